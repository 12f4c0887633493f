import gzip

import pytest

from shunter.training.objectives import parse_settings
from shunter_steps.core.step import StepError
from shunter_steps.core.workspace import write_record
from shunter_steps.data.data_files import find_data_files


def chosen(directory, names, *entries, split="train"):
    for name in names.split():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(gzip.compress(b"") if name.endswith(".gz") else b"")
    return " ".join(
        str(path.relative_to(directory))
        for path in find_data_files(directory, parse_settings(entries), split)
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("gsm8k_test.jsonl README.md", "gsm8k_test.jsonl"),
        ("a.json b.jsonl eval.json dataset_info.json", "a.json b.jsonl"),
        ("training.json testing.json", "training.json"),
        ("train_test/train.json train_test/test.json", "train_test/train.json"),
        ("train/0.json train/val.json test/0.json", "train/0.json"),
        ("train.json train.csv", "train.json"),
        ("train.csv test.json", "train.csv"),
        ("a.json a.json.gz b.json.gz notes.txt", "a.json b.json.gz"),
        ("part.1.jsonl part.2.jsonl", "part.1.jsonl part.2.jsonl"),
        ("trainset.csv myTestData.csv ~$trainset.xlsx", "trainset.csv"),
        ("train.txt test.txt meta.json", "train.txt"),
        ("constraints.json a.json", "a.json constraints.json"),
        ("a.json stories.txt", "a.json stories.txt"),
        ("a_train_clean.json a_test_clean.json test_hard.json", "a_train_clean.json"),
        ("chat.json gsm_test_v2.json test-00000-of-00001.json", "chat.json"),
        ("a.csv a.xlsx", "a.csv"),
        ("a/train.json b/train.json", "a/train.json b/train.json"),
        ("a.txt b.txt LICENSE.txt", "a.txt b.txt"),
        # This goes on to be refused by name, so that no data is left out in silence.
        ("a.json b.xlsx", "a.json b.xlsx"),
    ],
)
def test_which_files_are_the_training_data(tmp_path, names, expected):
    assert chosen(tmp_path, names) == expected


def test_a_folder_of_only_test_data_is_refused(tmp_path):
    with pytest.raises(StepError, match='no file is named for "train"'):
        chosen(tmp_path, "test.json val.json")


def test_several_configurations_are_not_mixed(tmp_path):
    with pytest.raises(StepError, match=r"main/train, socratic/train; .*data_files=main/train-\*"):
        chosen(tmp_path, "main/train-00000-of-00001.parquet socratic/train-00000-of-00001.parquet")


def test_a_file_that_is_named_for_no_split_is_not_left_out(tmp_path):
    with pytest.raises(StepError, match=r"dataset.data_files=gsm_train.jsonl,chat.jsonl$") as error:
        chosen(tmp_path, "gsm_train.jsonl chat.jsonl test.jsonl")
    assert chosen(tmp_path, "", str(error.value).split()[-1]) == "gsm_train.jsonl chat.jsonl"
    assert chosen(tmp_path, "", split="test") == "test.jsonl"


@pytest.mark.parametrize("names", ["chat.json dev_ops.json", "train.json unit_test_writing.json"])
def test_a_file_whose_name_only_mentions_a_split_is_not_left_out(tmp_path, names):
    with pytest.raises(StepError, match=f"data_files={names.replace(' ', ',')}"):
        chosen(tmp_path, names)


def test_files_of_one_name_are_read_once_only_if_their_rows_agree(tmp_path):
    (tmp_path / "a.json").write_text('[{"question": "Sum?", "answer": 4}]')
    (tmp_path / "a.csv").write_text("Question,Answer\nSum?,4\n")
    assert chosen(tmp_path, "") == "a.json"
    (tmp_path / "a.csv").write_text("Question,Answer\nSum?,5\n")
    with pytest.raises(StepError, match=r"a\.json, a\.csv"):
        chosen(tmp_path, "")
    assert chosen(tmp_path, "", "dataset.source=csv") == "a.csv"


@pytest.mark.parametrize(
    "configs",
    [
        "[{config_name: en, data_files: en/*}, {config_name: de, data_files: [de/*]}]",
        "[{config_name: en, data_dir: en}, {config_name: de, data_dir: de}]",
        "[{config_name: en, data_files: {train: en/a.json}},"
        " {config_name: de, data_files: [{split: train, path: de/a.json}]}]",
    ],
)
def test_one_of_a_cards_configurations_must_be_chosen(tmp_path, configs):
    (tmp_path / "README.md").write_text(f"---\nconfigs: {configs}\n---\n# Phrases\n")
    with pytest.raises(StepError, match="configurations, en, de;") as error:
        chosen(tmp_path, "en/a.json de/a.json")
    assert chosen(tmp_path, "", str(error.value).split()[-1]) == "en/a.json"
    assert chosen(tmp_path, "", "dataset.data_dir=de") == "de/a.json"


def test_a_card_says_which_split_a_file_is(tmp_path):
    files = "[{split: train, path: a.json}, {split: test, path: b.json}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs: [{{data_files: {files}}}]\n---\n")
    assert chosen(tmp_path, "a.json b.json") == "a.json"
    assert chosen(tmp_path, "", split="test") == "b.json"


def test_a_repositorys_directories_are_not_merged_without_a_card(tmp_path):
    write_record(tmp_path / ".shunter-download.json", {"repository": "org/name"})
    with pytest.raises(StepError, match=r"main, socratic; .*data_files=main/train.jsonl"):
        chosen(tmp_path, "main/train.jsonl socratic/train.jsonl")
