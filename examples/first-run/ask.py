"""Asks the model a question that is not in the data, before and after: ask.py RESULTS [QUESTION]"""

import sys
from pathlib import Path

# PEFT and transformers import torchao if it is there, and warn of the old one of torchtune.
sys.modules["torchao"] = None

import huggingface_hub
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, logging

QUESTION = "Could you sum up what Shunter is all about?"


def answer(model, tokenizer, question):
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    text = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return " ".join(text.split())


def main(results, question=QUESTION):
    logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()  # a public model needs no advice to log in
    adapter = Path(results) / "adapter"
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    print(f"Question: {question}")
    with model.disable_adapter():
        print(f"Before:   {answer(model, tokenizer, question)}")
    print(f"After:    {answer(model, tokenizer, question)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
