"""A gcloud whose cloud is the folder $FAKE_CLOUD, and whose ssh runs the command on this machine.

    setup                           the test's wishes; see `wish`
    resources/<kind>.<name>         queued resources, groups, templates and policies
    buckets/<bucket>/               Cloud Storage
    hosts/<slice number>/<worker>/  the home folder of each VM
    calls.txt, rejected.txt         every command, and those outside FLAGS

It starts hundreds of times in a test, and importing json would make that half again as slow, so it keeps its
state with marshal.
"""

import fcntl
import marshal
import os
import sys

# The flags that have been checked for each command; docs/launcher.md says against what. `=` marks one that takes a
# value, and `!` one that is required. --project and --zone are required here so that gcloud's defaults never count.
FLAGS = {
    "storage cp": "--no-clobber",
    "storage cat": "--range=",
    "storage ls": "",
    "compute tpus queued-resources create": "!--zone= !--node-id= !--accelerator-type= !--runtime-version= --spot "
    "--description= --scopes= --metadata= --labels= --reserved",
    "compute tpus queued-resources describe": "!--zone=",
    "compute tpus queued-resources delete": "!--zone= --force !--quiet",
    "compute tpus queued-resources ssh": "!--zone= --worker= --command= --tunnel-through-iap",
    "compute tpus tpu-vm describe": "!--zone=",
    "compute instance-templates create": "--machine-type= --maintenance-policy= --image-project= --image-family= "
    "--boot-disk-size= --description= --scopes= --metadata= --provisioning-model= --instance-termination-action=",
    "compute instance-templates describe": "",
    "compute instance-templates delete": "!--quiet",
    "compute resource-policies create workload-policy": "!--region= !--type= --accelerator-topology= --description=",
    "compute resource-policies describe": "!--region=",
    "compute resource-policies delete": "!--region= !--quiet",
    "compute instance-groups managed create": "!--zone= !--template= !--size= --description= --workload-policy= "
    "--target-size-policy-mode= --default-action-on-vm-failure=",
    "compute instance-groups managed describe": "!--zone=",
    "compute instance-groups managed list-instances": "!--zone=",
    "compute instance-groups managed delete": "!--zone= !--quiet",
    "compute ssh": "!--zone= --command= --tunnel-through-iap",
}
WIDE_FLAGS = "--quiet --format="
KINDS = {
    "queued-resources": "queued",
    "tpu-vm": "queued",
    "managed": "group",
    "instance-templates": "template",
    "resource-policies": "policy",
}


class Refusal(Exception):
    pass


def load(path):
    with open(path, "rb") as file:
        return marshal.load(file)


def store(path, data):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(temporary := f"{os.path.dirname(path)}/.{os.getpid()}.tmp", "wb") as file:
        file.write(data)
    os.replace(temporary, path)


def signal_hosts(prefix, signal):
    """Signals what was started on some VMs: the processes that inherited a $FAKE_HOST with this prefix."""
    found = False
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        try:
            with open(f"/proc/{pid}/environ", "rb") as file:
                if f"\0FAKE_HOST={prefix}".encode() in b"\0" + file.read() and pid != os.getpid():
                    os.kill(pid, signal)
                    found = True
        except OSError:
            pass
    return found


def power_off(hosts):
    while signal_hosts(f"{hosts}/", 9):
        pass


class FakeCloud:
    def __init__(self, root):
        self.root = str(root)

    def wish(self, key, default=None):
        """Returns an entry of the setup.

        lives: for each slice in turn, the states that it goes through, one for each look; the last state stays.
        refuse: rules [some of the command's words, "launcher" or "worker", error].
        drop_ssh: the first connection to each host breaks after starting the command, and gcloud runs it again.
        """
        return load(f"{self.root}/setup").get(key, default)

    def lock(self):
        file = open(f"{self.root}/lock", "w")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def path(self, kind, name):
        return f"{self.root}/resources/{kind}.{name}"

    def get(self, kind, name):
        if not os.path.exists(self.path(kind, name)):
            tpu = f"NOT_FOUND: Resource '{name}' was not found"
            raise Refusal(tpu if kind == "queued" else f"Could not fetch resource:\n - '{name}' was not found")
        return load(self.path(kind, name))

    def put(self, kind, name, resource):
        store(self.path(kind, name), marshal.dumps(resource))

    def hosts(self, resource):
        return f"{self.root}/hosts/{resource['number']}"

    def on_host(self, resource, worker, script):
        import subprocess

        home = f"{self.hosts(resource)}/{worker}"
        os.makedirs(home, exist_ok=True)
        env = {**os.environ, "HOME": home, "FAKE_HOST": home}
        return subprocess.Popen(["sh", "-c", script], cwd=home, env=env, stdin=subprocess.DEVNULL)

    def create(self, kind, name, flags):
        if os.path.exists(self.path(kind, name)):
            raise Refusal(f"ALREADY_EXISTS: Resource '{name}' already exists")
        resource = {"flags": flags}
        if "," in flags.get("--metadata", ""):
            raise Refusal("argument --metadata: Bad syntax for dict arg")
        if kind in ("queued", "group"):
            machine = flags if kind == "queued" else self.get("template", flags["--template"])["flags"]
            if "--workload-policy" in flags:
                self.get("policy", flags["--workload-policy"].rpartition("/")[2])
            number = len(os.listdir(f"{self.root}/hosts"))
            lives = self.wish("lives", [])
            resource.update(
                number=number,
                size=int(flags["--size"]) if kind == "group" else int(flags["--accelerator-type"].split("-")[1]) // 8,
                states=lives[number] if number < len(lives) else ["ACTIVE" if kind == "queued" else "RUNNING"],
                startup=machine.get("--metadata", "").removeprefix("startup-script="),
            )
            os.mkdir(self.hosts(resource))
        self.put(kind, name, resource)

    def look(self, kind, name):
        """Returns a slice's state, and moves it on to the next."""
        resource = self.get(kind, name)
        state = resource["state"] = resource["states"][0]
        resource["states"] = resource["states"][1:] or [state]
        if state in ("ACTIVE", "RUNNING") and (script := resource.pop("startup", None)):
            self.on_host(resource, 0, script).wait()
        self.put(kind, name, resource)
        return state

    def describe(self, kind, name):
        resource = self.get(kind, name)
        described = {"description": resource["flags"]["--description"]} if "--description" in resource["flags"] else {}
        if kind != "queued":
            return {"name": name, **described, **({"targetSize": resource["size"]} if kind == "group" else {})}
        state = {"state": self.look(kind, name)}
        if state["state"] == "FAILED":
            state["failedData"] = {"error": {"code": 8, "message": "There is no more capacity in the zone"}}
        return {"name": name, "state": state, "tpu": {"nodeSpec": [{"nodeId": name, "node": described}]}}

    def describe_node(self, name):
        resource = self.get("queued", name)
        return {"state": resource.get("node", "READY"), "networkEndpoints": [{"port": 8470}] * resource["size"]}

    def list_instances(self, name):
        state = self.look("group", name)
        stockout = {"errors": {"errors": [{"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "not enough resources"}]}}
        fields = {"lastAttempt": stockout} if state == "CREATING" else {"instanceStatus": state}
        return [{"instance": f"zones/z/instances/{name}-{i}", **fields} for i in range(self.get("group", name)["size"])]

    def delete(self, kind, name, flags):
        resource = self.get(kind, name)
        if kind == "queued":
            state = self.look(kind, name)
            if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and "--force" not in flags):
                raise Refusal(f"FAILED_PRECONDITION: DeleteQueuedResource is not supported when state is {state}")
        if kind in ("template", "policy") and any(n.startswith("group.") for n in os.listdir(f"{self.root}/resources")):
            raise Refusal(f"The resource '{name}' is already being used by an instance group")
        os.remove(self.path(kind, name))
        if "number" in resource:
            power_off(self.hosts(resource))

    def ssh(self, kind, name, worker, script):
        resource = self.get(kind, name)
        if resource.get("state") not in ("ACTIVE", "RUNNING") or int(worker) >= resource["size"]:
            raise Refusal("[/usr/bin/ssh] exited with return code [255].")
        dropped = self.on_host(resource, worker, script) if self.wish("drop_ssh") else None
        code = self.on_host(resource, worker, script).wait()
        if dropped:
            dropped.wait()
        return code

    def local(self, url):
        if not os.path.isdir(f"{self.root}/buckets/{url.split('/')[2]}"):
            raise Refusal(f"{url} not found: 404.")
        return f"{self.root}/buckets/{url.removeprefix('gs://')}"

    def storage(self, verb, urls, flags):
        if verb == "cp" and urls[0] == "-":
            data = sys.stdin.buffer.read()
            with self.lock():
                if not ("--no-clobber" in flags and os.path.exists(self.local(urls[1]))):
                    store(self.local(urls[1]), data)
            return
        path = self.local(urls[0])
        if verb == "ls" and os.path.isdir(path):
            for name in sorted(name for name in os.listdir(path) if not name.startswith(".")):
                print(f"{urls[0].rstrip('/')}/{name}" + "/" * os.path.isdir(f"{path}/{name}"))
        elif not os.path.isfile(path):
            raise Refusal(f"The following URLs matched no objects or files:\n{urls[0]}")
        elif verb == "ls":
            print(urls[0])
        else:
            with open(path, "rb") as file:
                data = file.read()[int(flags.get("--range", "0-").removesuffix("-")) :]
            sys.stdout.buffer.write(data) if verb == "cat" else store(os.path.abspath(urls[1]), data)

    def run(self, argv):
        caller = "worker" if "FAKE_HOST" in os.environ else "launcher"
        with open(f"{self.root}/calls.txt", "a") as file:
            file.write(f"{[caller, argv]!a}\n")
        try:
            command, names, flags = parse(argv)
        except Refusal as refusal:
            with open(f"{self.root}/rejected.txt", "a") as file:
                file.write(f"{refusal}: {argv}\n")
            raise
        for text, who, error in self.wish("refuse", []):
            if who == caller and text in " ".join(command):
                raise Refusal(error)
        if command[0] == "storage":
            return self.storage(command[1], names, flags)
        (name,) = names
        if command == ["compute", "ssh"]:
            return self.ssh("group", *name.rsplit("-", 1), flags["--command"])
        if command[-1] == "ssh":
            return self.ssh("queued", name, flags.get("--worker", "0"), flags["--command"])
        kind = next(KINDS[word] for word in command if word in KINDS)
        with self.lock():
            if "create" in command:
                return self.create(kind, name, flags)
            if "delete" in command:
                return self.delete(kind, name, flags)
            if "tpu-vm" in command:
                found = self.describe_node(name)
            else:
                found = self.list_instances(name) if "list-instances" in command else self.describe(kind, name)
        import json

        print(json.dumps(found) if flags.get("--format") == "json" else "a table, for people")


def parse(argv):
    """Returns the command's words, its positional arguments and its flags, refusing anything outside FLAGS."""
    command = next((key.split() for key in FLAGS if argv[: len(key.split())] == key.split()), None)
    if not command:
        raise Refusal("Invalid choice")
    known = f"{FLAGS[' '.join(command)]} {WIDE_FLAGS} {'!--project=' if command[0] == 'compute' else ''}".split()
    names, flags = [], {}
    for word in argv[len(command) :]:
        flag, equals, value = word.partition("=")
        if not word.startswith("--"):
            names.append(word)
        elif flag + equals not in [entry.lstrip("!") for entry in known] or flag in flags:
            raise Refusal(f"unrecognized or repeated argument {flag}")
        else:
            flags[flag] = value
    if missing := [entry for entry in known if entry[0] == "!" and entry.strip("!=") not in flags]:
        raise Refusal(f"{missing} must be specified")
    return command, names, flags


def main():
    try:
        sys.exit(FakeCloud(os.environ["FAKE_CLOUD"]).run(sys.argv[1:]))
    except Refusal as refusal:
        sys.exit(f"ERROR: (gcloud) {refusal}")
