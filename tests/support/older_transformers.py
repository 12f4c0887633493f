"""transformers 4.57, beside the installed torch. As a script, it is what runs in there."""

import json
import sys

# What differs from the installed packages. torch and the rest are those of this environment.
PACKAGES = ["transformers==4.57.1", "tokenizers==0.22.2", "huggingface-hub==0.36.2"]


class OlderTransformers:
    def __init__(self, directory):
        """Installs it into `directory`, which takes some seconds."""
        from tests.support.commands import run

        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
        run(*pip, "--target", directory, *PACKAGES, check=True)
        self._directory = directory

    def read(self, directories, conversation, texts=(), new_tokens=0):
        """For each directory, what `described` returns under this version."""
        from tests.support.commands import run

        work = json.dumps([list(map(str, directories)), conversation, list(texts), new_tokens])
        env = {"PYTHONPATH": self._directory, "HF_HUB_OFFLINE": 1}
        done = run(sys.executable, "-P", __file__, work, env=env, check=True)
        version, results = json.loads(done.stdout.splitlines()[-1])
        assert version == "4.57.1"
        return results


def described(directory, conversation, texts=(), new_tokens=0):
    """The `prompt`'s tokens and those of the `texts`. With `new_tokens`, also the `logits` of the
    first 64 tokens of the vocabulary after the prompt, the greedy `answer`, and if it `stopped`.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    text = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    result = {"prompt": prompt, "texts": [tokenizer(text)["input_ids"] for text in texts]}
    if not new_tokens:
        return result
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1, :64].tolist()
    new = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[0, len(prompt) :]
    answer = tokenizer.decode(new, skip_special_tokens=True)
    return result | {"logits": logits, "answer": answer, "stopped": len(new) < new_tokens}


if __name__ == "__main__":
    import transformers

    directories, *rest = json.loads(sys.argv[1])
    print(json.dumps([transformers.__version__, [described(d, *rest) for d in directories]]))
