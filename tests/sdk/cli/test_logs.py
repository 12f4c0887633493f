import subprocess

from tests.support.builders import runtime, step, train_job
from tests.support.commands import BIN, cli, eventually, write_yaml

# Each node waits for `go`. In the first attempt node 1 then fails, and node 0 is ended with it.
NODE = """
n=$PET_NODE_RANK; echo x >> tries-$n; try=$(wc -l < tries-$n); mkdir -p /workspace/output/logs
echo "try $try of $n" | tee -a /workspace/output/logs/rank-$n.log
until [ -e go ]; do sleep 0.05; done
[ $try = 2 ] || { [ $n = 1 ] && exit 1; exec sleep 600; }
"""


def test_one_pod_or_all_through_a_restart(tmp_path):
    twice = runtime(step("node", NODE, claim=True), failurePolicy={"maxRestarts": 1})
    path = write_yaml(tmp_path, train_job(trainer={"numNodes": 2}), twice)
    job = subprocess.Popen([BIN / "shunter", "run", path], stdout=subprocess.DEVNULL)
    eventually((tmp_path / "tries-1").exists)
    followers = [
        subprocess.Popen([BIN / "shunter", "logs", "job", "-f", *flags], stdout=-1, text=True)
        for flags in ([], ["--all"], ["--rank", "1"])
    ]
    heads = [follower.stdout.readline() for follower in followers]
    (tmp_path / "go").touch()
    one, every, rank = (h + f.stdout.read() for h, f in zip(heads, followers, strict=True))
    assert [process.wait() for process in [job, *followers]] == [0] * 4

    assert one == "try 1 of 0\n--- attempt 2 ---\ntry 2 of 0\n"
    for n in "01":
        own = [line for line in every.splitlines() if line.startswith(f"node-{n}: ")]
        assert [line[8:] for line in own] == [f"try 1 of {n}", "--- attempt 2 ---", f"try 2 of {n}"]
    assert rank == "try 1 of 1\ntry 2 of 1\n"
    assert cli("logs", "job").stdout == "try 2 of 0\n"
    earlier = cli("logs", "job", "--step", "node-1", "--earlier").stdout
    assert earlier == "--- attempt 1 ---\ntry 1 of 1\n--- attempt 2 ---\ntry 2 of 1\n"
    assert "no logs/rank-7.log" in cli("logs", "job", "--rank", "7").stderr
    assert "use one of: node-0, node-1" in cli("logs", "job", "--step", "node-7").stderr
