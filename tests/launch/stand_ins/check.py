"""Stands in for `bertjax check`. The setup's "checks" lists, for each start, each worker's exit code or "wait"."""

import marshal
import os
import sys
import time

cloud, worker = os.environ["FAKE_CLOUD"], int(os.path.basename(os.environ["FAKE_HOST"]))
with open(f"{cloud}/setup", "rb") as file:
    checks = marshal.load(file).get("checks", [])
with open(f"{cloud}/checks-{worker}.txt", "a+") as file:
    file.seek(0)
    start = len(file.readlines())
    file.write(ascii({"argv": sys.argv[1:], "token": os.environ.get("HF_TOKEN")}) + "\n")

code = checks[start][worker] if start < len(checks) else 0
while code == "wait":
    time.sleep(0.05)
status = "fail" if code else "pass"
print(f"{status}: the kernels on worker {worker}")
with open(sys.argv[sys.argv.index("--output") + 1], "w") as file:
    file.write(f'{{"checks": [{{"name": "kernels", "status": "{status}", "detail": ""}}]}}')
sys.exit(code)
