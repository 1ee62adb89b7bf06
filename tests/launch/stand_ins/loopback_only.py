"""Loaded into the launcher's and the workers' Python: stops any look-up or connection that would leave this machine."""

import os
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "socket.connect":
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        with open(f"{os.environ['FAKE_CLOUD']}/rejected.txt", "a") as file:
            file.write(f"a connection to {host}\n")
        raise PermissionError(f"{host} is outside the test")


sys.addaudithook(refuse_other_hosts)
