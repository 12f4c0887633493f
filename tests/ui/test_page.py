"""The page in Chromium, on local jobs that run a line of shell."""

import hashlib
import sys
from pathlib import Path

from playwright.sync_api import expect

from shunter.backends.local.run_directory import RunDirectory
from shunter.backends.results import copy_results
from shunter.backends.state_files import read_stored, write_stored
from shunter.client.deletion_guard import delete_job
from shunter.client.resumption import set_suspended
from tests.support.commands import eventually
from tests.ui.browsing import (
    confirm,
    drawn,
    press,
    reaches,
    run_again,
    run_as_engine,
    run_script,
    table_rows,
)

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SECRET = "only-the-job-knows"
METRIC = "<b>reward</b>"
REPORTER = f"""
import sys, time
from shunter import update_trainjob_status

for step in range(1, int(sys.argv[2]) + 1):
    metrics = {{"step": step, "{METRIC}": step * int(sys.argv[1])}}
    while not update_trainjob_status(50 * step, metrics=metrics):
        time.sleep(0.1)
"""


def test_logs_and_messages_stay_text_and_credentials_stay_behind(page, serve):
    script = rf"""echo $API_TOKEN; echo $API_TOKEN | sha256sum
        printf '\033[31mred\033[0m \033]0;title\007\n1%%\r99%%\n'; echo '{MARKUP}'; exit 3"""
    env = [{"name": "API_TOKEN", "value": SECRET}]
    run_script("hostile", script, env=env, args=[f"note={MARKUP}{SECRET}"])
    answers = []
    page.on("requestfinished", lambda request: answers.append(request.response()))
    serve().open(page)
    page.get_by_role("link", name="hostile").press("Enter")
    reaches(page, "Failed")
    digest = hashlib.sha256(f"{SECRET}\n".encode()).hexdigest()
    log = page.get_by_role("log")
    expect(log).to_contain_text(MARKUP)
    assert log.text_content() == f"<hidden>\n{digest}  -\nred ]0;title\n99%\n{MARKUP}\n"
    expect(page.locator(".diagnosis")).to_contain_text(MARKUP)
    expect(page.locator(".settings")).to_have_text(f"note={MARKUP}<hidden>")
    assert not page.locator("main img, main script").count()

    run_again(page, "Not a name", "spec:", "spec:")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("metadata.name: must")
    page.keyboard.press("Escape")
    run_again(page, "again", "trainer:", "trainer:\n    numNodes: 2")
    expect(page.get_by_role("heading", level=1)).to_have_text("again")
    reaches(page, "Failed")
    expect(page.get_by_label("Log of").locator("option")).to_contain_text(["node-0", "node-1"])
    expect(log).to_contain_text(digest)
    assert not any(SECRET in answer.text() for answer in list(answers) if "/api/" in answer.url)


def test_a_failed_job_resumes_and_its_only_results_are_not_deleted_lightly(page, serve, tmp_path):
    flag = tmp_path / "mended"
    script = f"[ -e {flag} ] || {{ echo broken; exit 1; }}; seq 2500"
    script += "; mkdir /workspace/output; echo 1 > /workspace/output/score"
    backend = run_script("flaky", script)
    serve().open(page, "job/local/flaky")
    reaches(page, "Failed")
    flag.touch()
    press(page, "Resume")
    confirm(page, "Resume")
    reaches(page, "Complete")
    log = page.get_by_role("log")
    expect(log).to_contain_text("2500")
    assert log.text_content().split() == [str(number) for number in range(501, 2501)]
    expect(page.locator(".log")).to_contain_text("500 earlier lines")
    page.get_by_label("Only lines with").fill("2499")
    expect(log).to_have_text("2499")
    page.get_by_label("Only lines with").clear()
    page.get_by_label("Log of").select_option(label="node-0, attempt 1 (failed)")
    expect(log).to_have_text("broken")

    results = page.locator(".results code")
    expect(results).to_have_text(backend.volume(backend.get("flaky")).results)
    expect(page.locator(".results dt")).to_have_text("Results")  # and not "Model"

    for last_word, left in (("Cancel", 1), ("Keep the results", 0)):
        press(page, "Delete")
        confirm(page, "Delete")
        question = page.get_by_role("dialog", name="Keep the only copy?")
        expect(question.get_by_role("button", name="Keep the results")).to_be_focused()
        confirm(page, last_word)
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert len(backend.list()) == left
    expect(page.locator("tbody .phase")).to_have_text("Deleted")
    page.get_by_role("link", name="flaky").press("Enter")
    expect(page.locator(".title button")).to_have_text(["Resume", "Delete"])
    score = Path(results.first.text_content()) / "score"
    assert score.read_text() == "1\n"
    press(page, "Delete")
    confirm(page, "Delete the results")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert not score.exists()


def test_the_list_filters_keeps_the_focus_and_fits_a_narrow_window(page, serve):
    run_script("alpha", "sleep 600")
    backend = run_script("beta", "exit 1")
    eventually(lambda: backend.get("beta").status.ending)
    site = serve()
    page.goto(f"http://{site.host}")
    expect(page.get_by_text("The key is missing")).to_be_visible()
    site.open(page)
    assert site.key not in page.url
    names = page.locator("tbody a")
    expect(names).to_have_count(2)
    for phase, name in (("Failed", "beta"), ("Active", "alpha")):
        page.get_by_label("Phase").select_option(phase)
        expect(names).to_have_text([name])
    page.get_by_label("Phase").select_option("")
    page.get_by_label("Search").fill("ALP")
    expect(names).to_have_text(["alpha"])
    page.get_by_label("Phase").select_option("Failed")
    page.reload()
    expect(page.get_by_text("0 of 2 jobs")).to_be_visible()
    page.get_by_label("Phase").select_option("")
    expect(names).to_have_text(["alpha"])

    page.get_by_label("Search").focus()
    for _ in ("the phase", "the box", "the link"):
        page.keyboard.press("Tab")
    set_suspended(backend, "alpha", True)
    expect(page.locator("tbody .phase")).to_have_text("Suspended")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.keyboard.press("Enter")
    reaches(page, "Suspended")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_runs_that_report_their_own_metric_are_compared_on_one_chart(page, serve, tmp_path):
    (code := tmp_path / "report.py").write_text(REPORTER)
    env = [{"name": "API_TOKEN", "value": SECRET}, {"name": "MODE", "value": "bold"}]
    run_as_engine("gentle", f"{sys.executable} {code} 1 2")
    run_as_engine("steep", f"{sys.executable} {code} 3 1", args=["optimizer.lr=1e-3"], env=env)
    serve().open(page)
    for name in ("gentle", "steep"):
        page.get_by_label(f"Compare {name}").press("Space")
    press(page, "Compare 2")
    legend = page.locator(".legend")
    expect(legend).to_have_text("gentle 2 at step 2steep 3 at step 1")
    page.locator(".chart svg").press("End")
    expect(legend).to_have_text("step 2gentle 2steep none")
    page.locator(".chart svg").press("Home")
    expect(legend).to_have_text("step 1gentle 1steep 3")
    expect(page.get_by_label("Metric")).to_have_text(METRIC)

    assert table_rows(page, "What differs") == {
        "optimizer.lr": ["2e-05", "0.001"],
        "API_TOKEN": ["not set", "<hidden>"],
        "MODE": ["not set", "bold"],
    }
    assert table_rows(page, "What is the same")["nodes"] == ["1"]
    assert drawn(page, "steep")[-1][1] < drawn(page, "gentle")[-1][1]
    linear = drawn(page, "gentle")
    page.get_by_label("Log scale").press("Space")
    assert drawn(page, "gentle") != linear
    page.reload()
    expect(page.get_by_label("Log scale")).to_be_checked()
    page.get_by_role("link", name="steep").press("Enter")
    expect(page.get_by_role("heading", name=METRIC)).to_be_visible()


def test_a_finished_job_says_where_its_model_is_until_it_is_deleted(page, serve, tmp_path):
    model = "/workspace/output/model"
    backend = run_script("tuned", f"mkdir -p {model}; echo {{}} > {model}/config.json")
    site = serve()
    eventually(lambda: backend.get("tuned").status.ending)
    backend.stop("tuned")
    job, copy = backend.get("tuned"), tmp_path / "copy"
    output = Path(backend.volume(job).results)
    copy_results(output, copy, job.uid, replace=False)
    backend.volume(job).record_copy(copy)
    state = read_stored(path := RunDirectory(output.parents[2]).state)
    state["status"] |= {"warning": "from 4.3 to 86", "lostSteps": 0, "goodput": 0.0}
    write_stored(path, state)

    site.open(page, "job/local/tuned")
    paths = page.locator(".results code")
    expect(paths).to_have_text([str(output / "model"), str(copy / "model")])
    expect(page.locator(".diagnosis")).to_contain_text("from 4.3 to 86")
    assert page.locator(".facts").text_content().endswith("Restarts0Goodput0%")
    (copy / "model/config.json").unlink()
    expect(paths).to_have_text([str(output / "model")])

    RunDirectory(output.parents[2]).request.write_text("{")
    reaches(page, "Failed")
    expect(page.locator(".title button")).to_have_text(["Delete"])
    expect(paths).to_have_text([str(output / "model")])
    delete_job(backend, backend.get("tuned"), discard=True)
    expect(page.get_by_role("alert").first).to_contain_text("deleted")
    expect(page.locator("main button:visible, .phase, .results:visible")).to_have_count(0)


def test_a_ranks_log_follows_and_a_double_click_acts_once(page, serve):
    backend = run_as_engine("live", "mkdir -p /workspace/output/logs; sleep 600")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    serve().open(page, "job/local/live")
    logs = eventually(lambda: backend.volume(backend.get("live"))).results_path / "logs"
    eventually(logs.is_dir)
    (logs / "rank-0.log").write_text("first\n")
    page.get_by_label("Log of").select_option("rank-0")
    expect(page.get_by_role("log")).to_have_text("first")
    page.reload()
    expect(page.get_by_role("log")).to_have_text("first")
    with (logs / "rank-0.log").open("a") as log:
        log.write("second\n")
    expect(page.get_by_role("log")).to_have_text("first second")

    dialogs = page.locator("dialog")
    page.get_by_role("button", name="Run again").dblclick()
    expect(dialogs).to_have_count(1)
    dialogs.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Suspend").dblclick()
    reaches(page, "Suspended")
    expect(dialogs).to_have_count(0)
    page.get_by_role("button", name="Delete").click()
    dialogs.get_by_role("button", name="Delete").dblclick()
    # The next question may open under the pointer before the second click.
    discard = dialogs.get_by_role("button", name="Delete the results")
    discard.dispatch_event("click", {"detail": 2})
    assert [url.rpartition("/")[2] for url in posts] == ["suspend", "delete"]
    discard.click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
