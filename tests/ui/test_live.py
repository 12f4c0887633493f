"""The page in Chromium, on a real training job."""

import os
import re
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.builders import runtime, step, train_job
from tests.support.cluster_finetune import s3_job, s3_secret, upload
from tests.support.commands import eventually, read_metrics
from tests.support.faults import steps_done, worker
from tests.support.tiny import save_rows
from tests.ui.browsing import confirm, drawn, press, reaches, read_curve, run_again, submit

ARGS = ["max_steps=90000", "global_batch_size=4", "optimizer.lr=1e-3", "save_every_n_steps=20"]


def grows_past(page, least):
    return eventually(lambda: (last := read_curve(page, "End")[0]) > least and last, 300)


def watch_a_kill_and_suspend(page, workspace, find_worker):
    drawn(page, "loss")
    drawn(page, "node-0/cpu")  # it takes two samples of one attempt
    page.evaluate("window.isFirstLoad = true")
    grows_past(page, max(40, read_curve(page, "End")[0]))
    expect(page.get_by_role("log")).to_contain_text("steps] loss")
    find_worker().kill()
    expect(page.locator(".restarts")).to_contain_text("SIGKILL")
    grows_past(page, steps_done(workspace) + 20)
    expect(page.locator(".timeline")).to_contain_text("2 attempts")

    press(page, "Suspend")
    reaches(page, "Suspended")
    eventually(lambda: not find_worker())
    losses = read_metrics(workspace / "output")
    eventually(lambda: read_curve(page, "End")[0] == len(losses))
    assert read_curve(page, "Home") == (1, pytest.approx(losses[0], rel=1e-3))
    for _ in range(len(drawn(page, "loss")) // 20):
        at, loss = read_curve(page, "PageDown")
        assert loss == pytest.approx(losses[at - 1], rel=1e-3)
    across = [x for x, _ in drawn(page, "loss")]
    strides = [right - left for left, right in pairwise(across)]
    assert 0 < min(strides) <= max(strides) < (across[-1] - across[0]) / 40

    chart = page.locator(".chart").first
    assert chart.locator(".restart").count() == 1
    assert chart.locator(".checkpoint").count() > 1
    for series in ("lr", "tokens_per_second", "node-0/cpu", "node-0/memory"):
        assert drawn(page, series)
    page.get_by_label("Log of").select_option(label="rank 0, every attempt")
    expect(page.get_by_role("log")).to_contain_text(re.compile("(Rank 0 of .*){2}", re.DOTALL))
    assert page.evaluate("window.isFirstLoad")
    return len(losses)


def delete(page, *answers):
    press(page, "Delete")
    for answer in answers:
        confirm(page, answer)
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()


def test_a_local_job(page, serve, tmp_path, tiny_model, shunter_home):
    name, data = f"watched-{os.getpid()}", save_rows(tmp_path / "rows.jsonl")
    sources = {"model": tiny_model, "dataset": data}
    downloads = {kind: {"storageUri": f"file://{path}"} for kind, path in sources.items()}
    backend = submit(train_job(name, "finetune", initializer=downloads, trainer={"args": ARGS}))
    serve().open(page, f"job/local/{name}")
    expect(page.locator(".timeline")).to_contain_text(f"in {data}")
    workspace = shunter_home / f"runs/{name}/volumes/initializer-{name}"
    watch_a_kill_and_suspend(page, workspace, lambda: worker(f"shunter resume {name} --local", 0))
    press(page, "Resume")
    confirm(page, "Resume")
    reaches(page, "Training")
    delete(page, "Delete", "Delete the results")
    assert not backend.list()
    assert not backend.deleted_jobs()


@pytest.mark.acceptance
def test_a_deleted_job_resumes_and_each_path_to_its_model_loads(page, serve, tmp_path, tiny_model):
    from transformers import AutoModelForCausalLM

    sources = {"model": tiny_model, "dataset": save_rows(tmp_path / "rows.jsonl")}
    downloads = {kind: {"storageUri": f"file://{path}"} for kind, path in sources.items()}
    export = {"shunter/export-to": f"file://{tmp_path}/export"}
    backend = submit(
        train_job("job", "finetune", export, initializer=downloads, trainer={"args": ARGS})
    )
    serve().open(page, "job/local/job")
    eventually(lambda: backend.get("job").status.checkpoint, 300)
    delete(page, "Delete", "Keep the results")
    page.get_by_role("link", name="job", exact=True).press("Enter")
    reaches(page, "Deleted")
    saved = max(
        Path(backend.volume(backend.deleted_jobs()[0]).results).parent.glob("checkpoints/step-*")
    )
    press(page, "Resume")
    page.get_by_label("Settings to change").fill(f"max_steps={int(saved.name[5:]) + 2}")
    confirm(page, "Resume")
    expect(page.get_by_role("heading", level=1)).to_have_text("job-r1")
    eventually(lambda: backend.get("job-r1").status.ending, 300)
    reaches(page, "Complete")
    expect(page.locator(".results dt")).to_have_text(["Model", "Exported to"])
    for path in page.locator(".results code").all_text_contents():
        assert AutoModelForCausalLM.from_pretrained(path).config.vocab_size == 259

    run_again(page, "again", "max_steps=90000", "max_steps=2")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("shunter/export-to: ")
    assert [job.name for job in backend.list()] == ["job-r1"]
    (tmp_path / "export/summary.json").write_text("{}")  # as if another job had replaced it
    expect(page.locator(".results code")).to_have_count(1)


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
def test_a_job_on_the_cluster(page, serve, nodes, namespace, cluster, s3, tiny_model, tmp_path):
    job = s3_job(upload(s3, tiny_model, save_rows(tmp_path / "rows.jsonl")), ARGS, nodes=2)
    job["metadata"]["annotations"] = {"shunter/max-restarts": "1"}
    namespace.apply(s3_secret(cluster, s3), job)
    serve(KUBECONFIG=str(namespace.user_kubeconfig())).open(page)
    page.get_by_label("Where").select_option("cluster")
    page.get_by_role("link", name="job", exact=True).press("Enter")
    namespace.wait(phase="Training", seconds=300)

    def find_worker():
        return worker(f"shunter resume job -n {namespace.name}", 1)

    at = watch_a_kill_and_suspend(page, namespace.volume("initializer-job"), find_worker)
    eventually(lambda: not namespace.pods("node"))
    assert any(name.startswith("shunter-") for name in namespace.names("Pod"))
    page.reload()
    assert read_curve(page, "End")[0] == at
    press(page, "Resume")
    confirm(page, "Resume")
    expect(page.locator("dialog")).to_have_count(0)  # until then the chart cannot take the focus
    grows_past(page, at + 20)
    page.get_by_label("Log of").select_option(label="node-1, attempt 3")
    expect(page.get_by_role("log")).to_contain_text("Rank 1 of 2")
    # The pod that followed rank 0's log goes once nobody looks at that.
    eventually(lambda: not any(name.startswith("shunter-") for name in namespace.names("Pod")))

    find_worker().kill()
    reaches(page, "Failed")
    expect(page.locator(".diagnosis")).to_contain_text("node-1 failed: rank 1")
    last = namespace.status()["checkpoint"] + 5
    press(page, "Resume")
    page.get_by_label("Settings to change").fill(f"max_steps={last}")
    page.get_by_label("Nodes").fill("1")
    confirm(page, "Resume")
    expect(page.get_by_role("heading", level=1)).to_have_text("job-r1")
    namespace.wait("job-r1", phase="Complete", seconds=300)
    assert grows_past(page, last - 1) == last
    assert read_curve(page, "Home")[0] == 1
    delete(page, "Delete")

    page.get_by_role("link", name="job", exact=True).press("Enter")
    run_again(page, "short", "max_steps=90000", "max_steps=7")
    expect(page.get_by_role("heading", level=1)).to_have_text("short")
    namespace.wait("short", phase="Complete", seconds=300)
    assert grows_past(page, 6) == 7
    command = f"shunter results -n {namespace.name} short ./short"
    expect(page.locator(".results code")).to_have_text(command)


@pytest.mark.acceptance
def test_deleting_asks_again_unless_the_claim_is_kept(page, serve, nodes, namespace):
    kept = train_job("kept", annotations={"shunter/keep-claim": "true"})
    namespace.apply(runtime(step("node", claim=True)), kept)
    site = serve(KUBECONFIG=str(namespace.user_kubeconfig()))
    site.open(page, "job/cluster/kept")
    run_again(page, "only", "keep-claim: 'true'", "keep-claim: 'false'")
    expect(page.get_by_role("heading", level=1)).to_have_text("only")
    reaches(page, "Complete")
    delete(page, "Delete", "Keep the results")
    page.get_by_role("link", name="only").press("Enter")
    reaches(page, "Deleted")
    expect(page.locator(".results code")).to_contain_text(f"-n {namespace.name} only@")
    delete(page, "Delete the results")
    page.get_by_role("link", name="kept").press("Enter")
    reaches(page, "Complete")
    delete(page, "Delete")
    assert not namespace.names("TrainJob")
    expect(page.locator("tbody a")).to_have_text(["kept"])
    expect(page.locator("tbody .phase")).to_have_text("Deleted")
