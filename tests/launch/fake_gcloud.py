"""A gcloud whose cloud is the folder $FAKE_CLOUD, and whose ssh runs the command on this machine.

    setup                           the test's wishes; see `wish`
    resources/<kind>.<name>         queued resources, groups, templates and policies
    buckets/<bucket>/               Cloud Storage
    hosts/<slice number>/<worker>/  the home folder of each VM
    calls.txt, rejected.txt         every command, and those outside FLAGS

fake_api.py serves the same cloud to the VMs over HTTP.

It starts hundreds of times in a test, and importing json would make that half again as slow, so it keeps its
state with marshal.
"""

import fcntl
import marshal
import os
import sys

# The flags that have been checked for each command; CONTRIBUTING.md says against what. `=` marks one that takes a
# value, and `!` one that is required. --project and --zone are required here so that gcloud's defaults never count.
FLAGS = {
    "storage cp": "--no-clobber",
    "storage cat": "--range=",
    "storage ls": "",
    "compute tpus queued-resources create": "!--zone= !--node-id= !--accelerator-type= !--runtime-version= --spot "
    "--description= --scopes= --metadata= --metadata-from-file= --labels= --reserved --internal-ips "
    "--valid-until-duration=",
    "compute tpus queued-resources describe": "!--zone=",
    "compute tpus queued-resources delete": "!--zone= --force !--quiet",
    "compute tpus queued-resources ssh": "!--zone= --worker= --command= --tunnel-through-iap",
    "compute tpus tpu-vm describe": "!--zone=",
    "compute instance-templates create": "--machine-type= --maintenance-policy= --image-project= --image-family= "
    "--boot-disk-size= --description= --scopes= --metadata= --provisioning-model= --instance-termination-action= "
    "--metadata-from-file= --no-address",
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
    "compute regions describe": "",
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
UNDELETABLE = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
EXPIRED_LOGIN = (
    "There was a problem refreshing your current auth tokens: Reauthentication failed. cannot prompt during "
    "non-interactive execution.\nPlease run:\n\n  $ gcloud auth login\n\nto obtain new credentials."
)
# The first word that a worker's gcloud does not know, by its age.
UNKNOWN_TO = {"old": "queued-resources", "ancient": "storage"}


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


def instance_name(group, worker):
    """Google ends each name in four random letters. These put the hosts in the reverse of JAX's order."""
    return f"{group}-{9999 - worker}"


def startup_script(flags):
    if "," in flags.get("--metadata", ""):
        raise Refusal("argument --metadata: Bad syntax for dict arg")
    key, _, path = flags.get("--metadata-from-file", "").partition("=")
    if key == "startup-script":
        with open(path) as file:
            return file.read()
    key, _, script = flags.get("--metadata", "").partition("=")
    return script if key == "startup-script" else ""


def objects_matching(buckets, url):
    """For gcloud, * stays within a folder, ** crosses folders wherever it stands, and /**/ also matches one slash."""
    import re

    wildcards = {"/**/": "/(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.split(r"(/\*\*/|\*\*|\*|\?|\[.*?\])", url)
    pattern = "".join(wildcards.get(piece, piece if piece.startswith("[") else re.escape(piece)) for piece in pieces)
    found = []
    for folder, folders, files in os.walk(buckets):
        prefix = f"gs:/{folder.removeprefix(buckets)}/"
        found += [prefix + name for name in files if re.fullmatch(pattern, prefix + name)]
        if "**" not in url:
            found += [f"{prefix}{name}/:" for name in folders if re.fullmatch(pattern, prefix + name)]
    return sorted(found)


class FakeCloud:
    def __init__(self, root):
        self.root = str(root)

    def wish(self, key, default=None):
        """Returns an entry of the setup.

        lives: for each slice in turn, the states that it goes through, one for each look; the last state stays.
        refuse: rules [some of the command's words, "launcher" or "worker", error].
        drop_ssh: the first connection to each host breaks after starting the command, and gcloud runs it again.
        ssh_drops_input: the command on the host gets no standard input.
        expired_login: every command of the launcher's fails for that reason.
        worker_gcloud: "old" has no queued resources, "ancient" no `storage` either, and "late" appears on a host only
            after seven connections.
        workers_may_delete: whether the slice's service account has that right.
        boots_early: the first host is up while the slice is still PROVISIONING.
        addresses, addresses_in_use: the region's quota of external addresses, and what others take of it.
        hold: a word. The launcher's command that has it does not return; "create" takes effect first.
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

    def record(self, argv, caller):
        with open(f"{self.root}/calls.txt", "a") as file:
            file.write(f"{[caller, argv]!a}\n")

    def reject(self, what):
        with open(f"{self.root}/rejected.txt", "a") as file:
            file.write(f"{what}\n")

    def on_host(self, resource, worker, script, with_input=False):
        import subprocess

        home = f"{self.hosts(resource)}/{worker}"
        os.makedirs(home, exist_ok=True)
        with open(f"{home}/connections", "a") as file:
            file.write(".")
            has_gcloud = self.wish("worker_gcloud") != "late" or file.tell() > 7
        sdk, _, tools = os.environ["PATH"].partition(":")
        if has_gcloud and not os.path.exists(f"{home}/snap"):
            os.symlink(sdk, f"{home}/snap")
        api = os.environ["FAKE_API"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env.update(HOME=home, TMPDIR=home, FAKE_HOST=home, PATH=f"{home}/snap:{tools}")
        env.update(GCE_METADATA_HOST=f"{api}/hosts/{resource['number']}/{worker}", BERTJAX_API_ENDPOINT=f"http://{api}")
        return subprocess.Popen(
            ["sh", "-c", script], cwd=home, env=env, stdin=None if with_input else subprocess.DEVNULL
        )

    def create(self, kind, name, flags):
        if os.path.exists(self.path(kind, name)):
            raise Refusal(f"ALREADY_EXISTS: Resource '{name}' already exists")
        if not flags.get("--valid-until-duration", "1s").removesuffix("s").isdecimal():
            raise Refusal("argument --valid-until-duration: Failed to parse duration")
        resource = {"flags": flags, "startup": startup_script(flags)}
        if kind == "group":
            resource["startup"] = self.get("template", flags["--template"])["startup"]
            resource["size"] = int(flags["--size"])
            if "--workload-policy" in flags:
                self.get("policy", flags["--workload-policy"].rpartition("/")[2])
        if kind == "queued":
            resource["size"] = int(flags["--accelerator-type"].split("-")[1]) // 8
        if kind in ("queued", "group"):
            number = resource["number"] = len(os.listdir(f"{self.root}/hosts"))
            lives = self.wish("lives", [])
            resource["states"] = lives[number] if number < len(lives) else ["ACTIVE" if kind == "queued" else "RUNNING"]
            os.mkdir(self.hosts(resource))
        if kind == "queued" and "--internal-ips" not in flags:
            quota = self.address_quota()
            if resource["size"] > quota["limit"] - quota["usage"]:
                resource.update(states=["PROVISIONING", "FAILED"], error="You have reached IN_USE_ADDRESSES limit.")
        self.put(kind, name, resource)

    def address_quota(self):
        limit, usage = self.wish("addresses", 8), self.wish("addresses_in_use", 0)
        return {"metric": "IN_USE_ADDRESSES", "limit": float(limit), "usage": float(usage)}

    def look(self, kind, name):
        """Returns a slice's state, and moves it on to the next."""
        resource = self.get(kind, name)
        state = resource["state"] = resource["states"][0]
        resource["states"] = resource["states"][1:] or [state]
        is_up = state in ("ACTIVE", "RUNNING") or (state == "PROVISIONING" and self.wish("boots_early"))
        if is_up and (script := resource.pop("startup", None)):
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
            message = resource.get("error", "There is no more capacity in the zone")
            state["failedData"] = {"error": {"code": 8, "message": message}}
        return {"name": name, "state": state, "tpu": {"nodeSpec": [{"nodeId": name, "node": described}]}}

    def describe_node(self, name):
        resource = self.get("queued", name)
        return {"state": resource.get("node", "READY"), "networkEndpoints": [{"port": 8470}] * resource["size"]}

    def list_instances(self, name):
        state = self.look("group", name)
        stockout = {"errors": {"errors": [{"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "not enough resources"}]}}
        fields = {"lastAttempt": stockout} if state == "CREATING" else {"instanceStatus": state}
        names = sorted(instance_name(name, worker) for worker in range(self.get("group", name)["size"]))
        return [{"instance": f"zones/z/instances/{instance}", **fields} for instance in names]

    def delete(self, kind, name, flags):
        resource = self.get(kind, name)
        if kind == "queued":
            state = resource["states"][0]
            if state in UNDELETABLE or (state == "ACTIVE" and "--force" not in flags):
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
        with_input = not self.wish("ssh_drops_input")
        dropped = self.on_host(resource, worker, script, with_input) if self.wish("drop_ssh") else None
        code = self.on_host(resource, worker, script, with_input).wait()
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
                if "--no-clobber" in flags and os.path.exists(self.local(urls[1])):
                    # A stream, unlike a file, is not skipped: the upload goes ahead, and its precondition fails.
                    raise Refusal("HTTPError 412: At least one of the pre-conditions you specified did not hold.")
                store(self.local(urls[1]), data)
            return
        if verb == "cp" and not urls[0].startswith("gs://"):
            with open(urls[0], "rb") as file:
                store(self.local(urls[1]), file.read())
            return
        if verb == "ls" and any(wildcard in urls[0] for wildcard in "*?["):
            if not (found := objects_matching(f"{self.root}/buckets", urls[0])):
                raise Refusal("One or more URLs matched no objects.")
            print(*found, sep="\n")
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
        self.record(argv, caller)
        try:
            command, names, flags = parse(argv)
        except Refusal as refusal:
            self.reject(f"{refusal}: {argv}")
            raise
        self.check_caller(caller, command)
        is_held = caller == "launcher" and self.wish("hold") in command
        if not is_held or "create" in command:
            code = self.execute(command, names, flags)
        if is_held:
            import time

            store(f"{self.root}/held", b"")
            time.sleep(600)
            raise Refusal("The command timed out.")
        return code

    def check_caller(self, caller, command):
        if caller == "launcher" and self.wish("expired_login"):
            raise Refusal(EXPIRED_LOGIN)
        unknown = UNKNOWN_TO.get(self.wish("worker_gcloud"))
        if caller == "worker" and unknown in command:
            raise Refusal(f"Invalid choice: '{unknown}'.")
        for text, who, error in self.wish("refuse", []):
            if who == caller and text in " ".join(command):
                raise Refusal(error)

    def execute(self, command, names, flags):
        if command[0] == "storage":
            return self.storage(command[1], names, flags)
        (name,) = names
        if command == ["compute", "ssh"]:
            group = name.rpartition("-")[0]
            workers = {instance_name(group, worker): worker for worker in range(self.get("group", group)["size"])}
            return self.ssh("group", group, workers[name], flags["--command"])
        if command[-1] == "ssh":
            return self.ssh("queued", name, flags.get("--worker", "0"), flags["--command"])
        kind = next((KINDS[word] for word in command if word in KINDS), None)
        with self.lock():
            if "create" in command:
                return self.create(kind, name, flags)
            if "delete" in command:
                return self.delete(kind, name, flags)
            if "regions" in command:
                found = {"quotas": [{"metric": "CPUS", "limit": 1.0, "usage": 0.0}, self.address_quota()]}
            elif "tpu-vm" in command:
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
