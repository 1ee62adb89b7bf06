"""Runs on every host from its boot, and deletes the slice once the host has gone too long with no worker.py.

That covers capacity that arrives while the launcher is away, and a reboot. `slices.py` sends this file and `vm.py` in
the startup script. Usage: python3 guard.py API PROJECT ZONE NAME WORKER_FOLDER IDLE_SECONDS
"""

import subprocess
import sys
import time

import vm

LOOKS = 10  # In a row that must find the host idle.


def is_idle(slice: vm.OwnSlice, worker_folder: str) -> bool:
    # The brackets keep one pgrep from finding another.
    search = subprocess.run(["pgrep", "-f", f"{worker_folder}/launch/worke[r].py"], stdout=subprocess.DEVNULL)
    if search.returncode == 0:
        return False
    try:
        # The launcher cannot start a worker before the whole slice is ready, so the time until then does not count.
        return not slice.is_provisioning()
    except vm.ApiError as error:
        print(error, flush=True)
        return True


def guard(slice: vm.OwnSlice, worker_folder: str, idle_seconds: float) -> None:
    idle_looks = 0
    while True:
        time.sleep(idle_seconds / LOOKS)
        idle_looks = idle_looks + 1 if is_idle(slice, worker_folder) else 0
        # The first idle look may come the moment the slice is ready, so it only starts the clock.
        if idle_looks > LOOKS:
            try:
                slice.delete()
            except vm.ApiError as error:
                print(error, flush=True)


if __name__ == "__main__":
    api, project, zone, name, folder, seconds = sys.argv[1:]
    guard(vm.OwnSlice(api, project, zone, name), folder, float(seconds))
