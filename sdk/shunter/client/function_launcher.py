"""Runs a CustomTrainer's function. Its source is sent as `python -c`, so it needs no Shunter.

Arguments: "torch" or "plain", and the function's source. The runtime's own args follow, unread.
"""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv


def main(launcher: str, source: str) -> None:
    directory = tempfile.mkdtemp(prefix="shunter-", dir=os.environ.get("SHUNTER_SCRATCH"))
    script, python = os.path.join(directory, "train_function.py"), sys.executable
    with open(script, "w", encoding="utf-8") as file:
        file.write(source)
    if packages := os.environ.get("SHUNTER_PACKAGES", "").splitlines():
        # Install into a venv that inherits this environment's packages and leaves them unchanged.
        layer = os.path.join(directory, "env")
        venv.create(layer, symlinks=True)
        own = sysconfig.get_path("purelib", vars={"base": layer})
        with open(os.path.join(own, "base.pth"), "w") as file:
            for path in site.getsitepackages():
                file.write(f"import site; site.addsitedir({path!r})\n")
        python = os.path.join(layer, "bin", "python")
        os.environ["PATH"] = os.path.dirname(python) + os.pathsep + os.environ.get("PATH", "")
        if subprocess.call([python, "-m", "pip", "install", "--quiet", "--", *packages]):
            sys.exit("shunter: error: pip could not install packages_to_install; see the log")
    module = ["-m", "torch.distributed.run"] if launcher == "torch" else []
    os.execv(python, [python, *module, script])


if __name__ == "__main__":
    main(*sys.argv[1:3])
