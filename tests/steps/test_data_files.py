import pytest

from shunter.api.settings import parse_settings
from shunter_steps.prepare.data_files import find_data_files
from shunter_steps.step import StepError


def chosen(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return " ".join(
        str(path.relative_to(folder))
        for path in find_data_files(folder, parse_settings([]), "train")
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("gsm8k_test.jsonl README.md", "gsm8k_test.jsonl"),
        ("a.json b.jsonl eval.json dataset_info.json", "a.json b.jsonl"),
        ("training.json testing.json constraints.json", "training.json"),
        ("train_test/train.json train_test/test.json", "train_test/train.json"),
        ("train/0.json train/val.json test/0.json", "train/0.json"),
        ("train.json train.csv", "train.json"),
        ("train.csv test.json", "train.csv"),
        ("a.json a.json.gz b.json.gz notes.txt", "a.json b.json.gz"),
        ("part.1.jsonl part.2.jsonl", "part.1.jsonl part.2.jsonl"),
        ("trainset.csv myTestData.csv ~$trainset.xlsx", "trainset.csv"),
        ("train.txt test.txt meta.json", "train.txt"),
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
