from shunter.backends.delivery import deliver, holds_results


def test_a_copy_that_lost_a_file_inside_is_no_copy(tmp_path):
    (weights := tmp_path / "results/model/model.safetensors").parent.mkdir(parents=True)
    weights.write_text("weights")
    deliver(tmp_path / "results", copy := tmp_path / "copy", "uid", replace=False)
    assert (holds_results(copy, "uid"), holds_results(copy, "other")) == (True, False)
    (copy / "model/model.safetensors").unlink()
    assert not holds_results(copy, "uid")
