"""A copy of the launcher in a stand-in checkout, with a PATH on which the only gcloud is the fake one."""

import ast
import marshal
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch import fake_gcloud

HERE = Path(__file__).parent
LAUNCH = HERE.parent.parent / "launch"
SYSTEM_TOOLS = ("sh", "flock", "gzip", "ln", "mkdir", "nohup", "pgrep", "sleep", "tar", "touch")


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """The whole PATH of the launcher and the workers, so that no real gcloud, uv, curl or sudo can be reached."""
    if sys.platform != "linux" or not all(map(shutil.which, SYSTEM_TOOLS)):
        pytest.skip(f"The fake workers need Linux and {', '.join(SYSTEM_TOOLS)}")
    root = tmp_path_factory.mktemp("tools")
    # An environment with nothing in it, as on a laptop before `make install`. LAUNCH_TEST_PYTHON tries another version.
    base = os.environ.get("LAUNCH_TEST_PYTHON", sys.executable)
    subprocess.run([base, "-m", "venv", "--without-pip", root / "empty"], check=True)
    python = root / "empty/bin/python"
    write(root / "bin/python3", f'#!/bin/sh\nexec {shlex.quote(str(python))} "$@"\n', 0o755)
    shutil.copy(HERE / "fake_gcloud.py", root / "bin")
    write(root / "bin/gcloud", f"#!{python} -S\nimport fake_gcloud\nfake_gcloud.main()\n", 0o755)
    shutil.copy(HERE / "stand_ins/curl", root / "bin")
    for name in SYSTEM_TOOLS:
        (root / "bin" / name).symlink_to(shutil.which(name))
    shutil.copytree(LAUNCH, root / "launch")
    subprocess.run([python, "-m", "compileall", "-q", root / "launch"], check=True)
    return root / "bin"


class Cloud(fake_gcloud.FakeCloud):
    """The fake cloud, and a user who types commands at it."""

    def __init__(self, folder, tools):
        super().__init__(folder / "cloud")
        self.folder, self.checkout, self.laptop = folder / "cloud", folder / "checkout", folder / "laptop"
        self.launchers = []
        for name in ("resources", "hosts", "buckets/bucket"):
            (self.folder / name).mkdir(parents=True)
        self.laptop.mkdir()
        self.setup()
        shutil.copy(HERE / "stand_ins/uv", self.folder)
        shutil.copytree(tools.parent / "launch", self.checkout / "launch")
        shutil.copytree(HERE / "stand_ins", self.checkout / "bertjax")
        shutil.copy(HERE / "stand_ins/train.py", self.checkout / "bertjax/finetune.py")
        for name in ("pyproject.toml", "requirements.lock", "configs/tiny.py", "configs/finetune/task.py", "key.json"):
            write(self.checkout / name, "{}")
        self.env = {"PATH": str(tools), "HOME": str(self.laptop), "FAKE_CLOUD": self.root}
        self.env.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
        assert b"fake_gcloud" in Path(shutil.which("gcloud", path=self.env["PATH"])).read_bytes()

    def setup(self, **wishes):
        fake_gcloud.store(f"{self.root}/setup", marshal.dumps(wishes))

    def install_bertjax(self):
        site = self.checkout / ".venv/site"
        write(site / "bertjax-0.dist-info/METADATA", "Name: bertjax\nVersion: 0\n")
        script = f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(site))} exec python3 "$@"\n'
        write(self.checkout / ".venv/bin/python", script, 0o755)

    def start(self, *words):
        output = self.laptop / f"output-{len(self.launchers)}"
        with output.open("w") as file:
            command = ["python3", self.checkout / "launch/tpu.py", *words]
            process = subprocess.Popen(command, cwd=self.laptop, env=self.env, stdout=file, stderr=file)
        process.output = output.read_text
        self.launchers.append(process)
        return process

    def start_up(self, *flags, name="run", tpu="v4-16", config="configs/tiny.py", workdir="gs://bucket/run"):
        place = ["--zone", "us-central2-b", "--project", "project", "--poll", "0.1"]
        return self.start("up", name, "--tpu", tpu, "--config", config, "--workdir", workdir, *place, *flags)

    def end(self, process, code):
        """Waits for a command, checks its exit code, and returns what it printed."""
        assert process.wait(120) == code, process.output()
        assert "Traceback" not in process.output()
        return process.output()

    def up(self, *flags, code=0, **options):
        return self.end(self.start_up(*flags, **options), code)

    def command(self, *words, code=0):
        return self.end(self.start(*words, "--poll", "0.1"), code)

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, [process.output() for process in self.launchers]
            time.sleep(0.05)

    def preempt(self, kind, **changes):
        with self.lock():
            resource = self.get(kind, "run")
            self.put(kind, "run", {**resource, **changes})
            fake_gcloud.power_off(self.hosts(resource))

    def power_off(self):
        fake_gcloud.power_off(f"{self.root}/hosts")

    def lines(self, name):
        path = self.folder / name
        return [ast.literal_eval(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def starts(self, worker):
        return self.lines(f"starts-{worker}.txt")

    def calls(self, word="", caller=None):
        return [argv for who, argv in self.lines("calls.txt") if caller in (None, who) and (not word or word in argv)]

    def resources(self):
        return sorted(path.name for path in (self.folder / "resources").glob("[!.]*"))


@pytest.fixture
def cloud(tmp_path, tools):
    cloud = Cloud(tmp_path, tools)
    yield cloud
    for process in cloud.launchers:
        process.kill()
        process.wait()
    cloud.power_off()
    rejected = cloud.folder / "rejected.txt"
    assert not rejected.exists(), rejected.read_text()
