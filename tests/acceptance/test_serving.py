"""What a job delivers works where people serve models. The data is model-written."""

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from shunter.training.families import FAMILIES
from shunter_steps.core.workspace import Workspace
from shunter_steps.models.rounding import MIN_KEPT, kept_share, round_stochastically
from tests.support.builders import train_job
from tests.support.commands import write_yaml
from tests.support.exports import trained_and_exported
from tests.support.llama_cpp import greedy_tokens, llama_server
from tests.support.older_transformers import OlderTransformers, described
from tests.support.ollama import ollama_server
from tests.support.real_model import job_file, run_job
from tests.support.tiny import CHATML, plain_loss, save_model, save_rows

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]

CAPITALS = {"Chile": "Santiago", "Ghana": "Accra", "Nepal": "Kathmandu", "Italy": "Rome"}
CAPITALS |= {"Cuba": "Havana", "Egypt": "Cairo", "Poland": "Warsaw", "Japan": "Tokyo"}
ROWS = [{"question": f"Capital of {k}?", "answer": f"It is {v}."} for k, v in CAPITALS.items()]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = ["In  2024,\t 3.50 €", " a\n\n  b<|im_end|>c", "héllo 世界 🙂"]


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return OlderTransformers(tmp_path_factory.mktemp("transformers-4"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    data = save_rows(directory / "rows.jsonl", ROWS)
    args = ["model.lora_rank=8", "max_steps=2", "export.formats=[gguf]"]
    with pytest.MonkeyPatch.context() as patch:  # each test's own home does not exist yet
        patch.setenv("SHUNTER_HOME", str(directory / "home"))
        return run_job(job_file(directory, data, args))[0]


def test_the_default_model_in_transformers_4(results, base, older):
    trained_with = described(base, QUESTION, TEXTS)
    assert older.read([results / "model", results / "adapter"], QUESTION, TEXTS) == [
        trained_with,
        trained_with,
    ]
    [served] = older.read([results / "model"], QUESTION, new_tokens=40)
    today = described(results / "model", QUESTION, new_tokens=40)
    assert served["logits"] == pytest.approx(today["logits"], abs=1e-3)
    assert "Paris" in served["answer"]
    assert served["stopped"]


def test_the_default_model_in_ollama(results, base, tmp_path):
    with ollama_server(tmp_path) as ollama:
        ollama.create("base", base)
        ollama.create("tuned", results / "model")
        original, tuned = (ollama.call("show", {"model": name}) for name in ("base", "tuned"))
        reply = ollama.chat("tuned", QUESTION, new_tokens=400)
    print(f"\nOllama: {reply['message']['content']}")
    assert tuned["template"] == original["template"]
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"


def test_the_default_models_gguf_in_llama_cpp_and_ollama(results, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(results / "model")
    model = AutoModelForCausalLM.from_pretrained(results / "model", dtype=torch.float32)
    questions = [QUESTION, [{"role": "user", "content": "Explain in 100 words why it rains."}]]
    prompts = [
        tokenizer.apply_chat_template(q, add_generation_prompt=True)["input_ids"] for q in questions
    ]
    answers = [greedy_tokens(model, prompt, 64) for prompt in prompts]
    with llama_server(results / "gguf/model-f16.gguf", tmp_path) as server:
        assert [server.tokenize(text) for text in TEXTS] == list(map(tokenizer.encode, TEXTS))
        assert [server.tokenize(server.render(question)) for question in questions] == prompts
        assert [server.greedy(prompt, 64) for prompt in prompts] == answers
    with ollama_server(tmp_path) as ollama:
        ollama.create_from("tuned", results / "gguf/Modelfile")
        reply = ollama.chat("tuned", QUESTION)
    print(f"\nthe same {sum(map(len, answers))} tokens; Ollama: {reply['message']['content']}")
    assert reply["prompt_eval_count"] == len(prompts[0])
    assert reply["message"]["content"] == tokenizer.decode(answers[0], skip_special_tokens=True)
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"


def test_the_share_that_bf16_keeps_predicts_the_gain_that_it_keeps(results, base):
    """The job's update, scaled down and up, stands in for shorter and longer runs."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    rows = [{"instruction": row["question"], "input": "", "output": row["answer"]} for row in ROWS]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    model = PeftModel.from_pretrained(model, results / "adapter").merge_and_unload()
    updates = {n: w - before[n] for n, w in model.named_parameters() if "_proj" in n}

    def loss_with(weights):
        model.load_state_dict(weights, strict=False)
        return plain_loss(model, tokenizer, rows).item()

    untrained, found = loss_with(before), []
    for scale in (0.1, 1, 3, 10):
        after = {name: before[name] + scale * update for name, update in updates.items()}
        kept = kept_share(((before[name], after[name]) for name in after), torch.bfloat16)
        exact, rounded = loss_with(after), loss_with({n: w.bfloat16() for n, w in after.items()})
        found.append((kept, (untrained - rounded) / (untrained - exact)))
        drawn = loss_with({n: round_stochastically(w, torch.bfloat16, n) for n, w in after.items()})
        print(
            f"\nx{scale}: loss {untrained:.3f} to {exact:.3f}; in bf16 {rounded:.3f}, {kept=:.3f}"
        )
        print(f"rounded stochastically: {drawn:.3f}")
        assert (untrained - drawn) / (untrained - exact) > 0.8
    assert min(gain for kept, gain in found if kept >= MIN_KEPT) > 0.9
    assert min(gain for kept, gain in found if kept < MIN_KEPT) < 0.5


def save_llama_2s_kind_of_tokenizer(directory):
    """It adds BOS and a space, and transformers 5 rebuilds it by its class."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", *(f"<0x{n:02X}>" for n in range(256)), "a"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.ByteFallback()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(directory)
    config = directory / "tokenizer_config.json"
    config.write_text(config.read_text().replace("TokenizersBackend", "LlamaTokenizer"))


def test_each_family_that_transformers_5_saved_means_the_same_in_4(tmp_path, older):
    long = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling = {"llama": llama3, "phi3": long, "olmo2": {"rope_type": "linear", "factor": 2.0}}
    scaling["qwen2"] = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    families = [family for family in FAMILIES if not family.startswith("qwen3_5")]  # new in 5
    workspaces = [Workspace(tmp_path / family) for family in families]
    for family, workspace in zip(families, workspaces, strict=True):
        rope = {"rope_type": "default", "rope_theta": 300.0} | scaling.get(family, {})
        if family == "gemma3_text":
            rope = {"full_attention": rope | scaling["olmo2"], "sliding_attention": rope}
        own = {"original_max_position_embeddings": 256} if family == "phi3" else {}
        save_model(workspace.model, family, rope_parameters=rope, vocab_size=264, **own)
        if family in ("llama", "phi3"):
            save_llama_2s_kind_of_tokenizer(workspace.model)
        trained_and_exported(workspace, "max_steps=1")

    exports = [workspace.output / "model" for workspace in workspaces]
    served = older.read(exports, QUESTION, TEXTS, new_tokens=1)
    for workspace, export, old in zip(workspaces, exports, served, strict=True):
        trained_with = described(workspace.model, QUESTION, TEXTS, new_tokens=1)
        for found in (old, described(export, QUESTION, TEXTS, new_tokens=1)):
            assert found["prompt"] == trained_with["prompt"], export
            assert found["texts"] == trained_with["texts"], export
            # One step at 2e-5 moves them less than that, and another RoPE far more.
            assert found["logits"] == pytest.approx(trained_with["logits"], abs=0.03), export


def test_lora_on_a_base_whose_closing_token_was_never_trained_stops(tmp_path):
    base = tmp_path / "base"
    patterns = ["*.json", "model.safetensors"]
    snapshot_download("HuggingFaceTB/SmolLM2-135M", local_dir=base, allow_patterns=patterns)
    (base / "chat_template.jinja").write_text(CHATML)
    sources = {"model": base, "dataset": save_rows(tmp_path / "rows.jsonl", ROWS)}
    sources = {name: {"storageUri": f"file://{path}"} for name, path in sources.items()}
    args = ["model.lora_rank=8", "max_steps=30", "optimizer.lr=2e-3", "global_batch_size=4"]
    job = train_job(runtime="finetune", initializer=sources, trainer={"args": args})
    results = run_job(write_yaml(tmp_path, job))[0]

    tokenizer = AutoTokenizer.from_pretrained(results / "adapter")
    closing = tokenizer.convert_tokens_to_ids("<|im_end|>")
    turns = [{"role": "user", "content": "Capital of France?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    answered = tokenizer.encode("It is Paris.", return_tensors="pt")
    merged = AutoModelForCausalLM.from_pretrained(results / "model")
    original = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for model in (merged, PeftModel.from_pretrained(original, results / "adapter")):
        with torch.no_grad():
            logits = model(torch.cat([prompt["input_ids"], answered], 1)).logits[0, -1]
        torch.manual_seed(0)
        options = {"do_sample": True, "temperature": 0.7, "num_return_sequences": 12}
        samples = model.generate(**prompt, **options, max_new_tokens=40)
        longest = samples.shape[1] - prompt["input_ids"].shape[1]
        print(f"\nthe closing token: {logits.softmax(0)[closing]:.4f}; longest sample: {longest}")
        assert logits.softmax(0)[closing] > 0.95
        assert longest < 20
