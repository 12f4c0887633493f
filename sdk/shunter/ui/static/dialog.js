// A modal dialog. It stays open and shows the error if its action is refused.

import { h, notice } from "./dom.js";

/** Each answer has a `verb` and a `submit`. The last is the default. Resolves once it has closed. */
export function dialog(title, answers, ...content) {
  const problem = notice();
  const usual = answers.at(-1);
  const cancel = h("button", { type: "button", autofocus: usual.danger, onclick: () => isSending || box.close() }, "Cancel");
  const buttons = answers.map((answer) => answer === usual
    ? h("button", { class: answer.danger ? "danger" : "primary", autofocus: answers.length > 1 }, answer.verb)
    : h("button", { type: "button", class: answer.danger && "risky", onclick: () => send(answer) }, answer.verb));
  let isSending = false;

  function setSending(value) {
    isSending = value;
    // A button that is truly disabled would lose the focus.
    for (const button of [cancel, ...buttons]) button.ariaDisabled = value ? "true" : null;
  }

  async function send(answer) {
    if (isSending) return;
    setSending(true);
    problem.textContent = "";
    try {
      await answer.submit();
      box.close();
    } catch (error) {
      problem.textContent = error.message;
      setSending(false);
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    send(usual);
  }

  const oncancel = (event) => isSending && event.preventDefault();
  const box = h("dialog", { "aria-label": title, oncancel, onclose: () => box.remove() },
    h("form", { onsubmit }, h("h2", {}, title), content, problem,
      h("div", { class: "buttons" }, cancel, buttons)));
  document.body.append(box);
  box.showModal();
  return new Promise((closed) => box.addEventListener("close", closed));
}
