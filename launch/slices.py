"""A slice as a queued resource or as a Compute Engine instance group: the gcloud commands, and the states."""

import re
import shlex
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import gcloud
from gcloud import GcloudError, LaunchError
from hardware import Hardware
from records import Launch

ABSENT, WAITING, READY, BROKEN = "absent", "waiting", "ready", "broken"

# The workers write to the bucket and delete their own slice; Compute Engine's default scopes allow neither.
SCOPES = "--scopes=https://www.googleapis.com/auth/cloud-platform"


class State(NamedTuple):
    phase: str
    detail: str  # In Google's words.
    launch: Launch | None = None  # None unless this launcher made the slice.
    workers: tuple[str, ...] = ()  # What ssh calls each host, once the slice is ready.


class Resource(NamedTuple):
    group: str  # The words after `gcloud compute`.
    name: str
    flags: list[str]
    delete_flags: tuple[str, ...] = ()

    def command(self, verb: str, *flags: str) -> list[str]:
        return ["gcloud", "compute", *self.group.split(), *verb.split(), self.name, *self.flags, *flags]

    @property
    def describe(self) -> list[str]:
        return self.command("describe", "--format=json")

    @property
    def delete(self) -> list[str]:
        return self.command("delete", *self.delete_flags, "--quiet")


@dataclass(frozen=True)
class Request:
    """What to create."""

    hardware: Hardware
    spot: bool
    gcloud_flags: list[str]

    @property
    def replaces_startup_script(self) -> bool:
        return any(flag.split("=")[0] == "--metadata" or "startup-script" in flag for flag in self.gcloud_flags)

    def merge(self, defaults: list[str], startup_script: str) -> list[str]:
        """Returns the defaults that the user's flags do not replace, and then those."""
        given = {flag.split("=")[0] for flag in self.gcloud_flags}
        if "--image" in given:
            given.add("--image-family")
        if not self.replaces_startup_script:
            defaults = [*defaults, f"--metadata=startup-script={startup_script}"]
        return [flag for flag in defaults if flag.split("=")[0] not in given] + self.gcloud_flags


def launch_of(resource: dict[str, Any]) -> Launch | None:
    # gcloud puts a queued resource's --description on its node.
    for spec in resource.get("tpu", {}).get("nodeSpec", []):
        resource = spec.get("node", {})
    return Launch.from_mark(resource.get("description", ""))


@dataclass(frozen=True)
class Slice(ABC):
    name: str
    zone: str
    project: str
    api: ClassVar[str]

    def __post_init__(self) -> None:
        # 36 characters leave room for the zone in the name of a template.
        if not re.fullmatch("[a-z]([-a-z0-9]{0,34}[a-z0-9])?", self.name):
            raise LaunchError(
                f"{self.name!r} cannot name a slice: use up to 36 lower-case letters, digits and inner hyphens, "
                "starting with a letter."
            )
        if not re.fullmatch("[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise LaunchError(f"--zone {self.zone!r} is not a zone, such as us-central2-b.")
        if not re.fullmatch("[a-z0-9][-a-z0-9.:]*", self.project):
            raise LaunchError(f"--project {self.project!r} is not a project ID.")

    @property
    def location(self) -> list[str]:
        return [f"--zone={self.zone}", f"--project={self.project}"]

    @property
    @abstractmethod
    def resources(self) -> list[Resource]:
        """Everything that may be created, in the order of deletion. Only the first one bills."""

    @property
    @abstractmethod
    def members_command(self) -> list[str]:
        """Prints the state of the slice's machines."""

    @abstractmethod
    def create_commands(self, request: Request, launch: Launch, idle_seconds: float) -> list[list[str]]: ...

    @abstractmethod
    def ssh_command(self, worker: str, script: str) -> list[str]: ...

    @abstractmethod
    def _state(self, resource: dict[str, Any]) -> State: ...

    def state(self) -> State:
        resource = gcloud.describe(self.resources[0].describe)
        if resource is None:
            return State(ABSENT, "does not exist")
        return self._state(resource)._replace(launch=launch_of(resource))

    def idle_guard(self, launch: Launch, seconds: float) -> str:
        """Returns a startup script that deletes the slice if a host is found with no worker.py running.

        That covers capacity that arrives while the launcher is away, and a reboot. The script holds no comma, at which
        gcloud would split it, and the brackets keep pgrep from finding the script itself.
        """
        loop = (
            f'while sleep {seconds:g}; do pgrep -f "{launch.folder_on_worker}/launch/worke[r].py"'
            f" || {shlex.join(self.resources[0].delete)}; done"
        )
        return f"#!/bin/sh\nnohup sh -c '{loop}' >/dev/null 2>&1 &"

    def delete(self, launch: Launch | None, poll: float, patience: float) -> None:
        """Deletes what `launch` created, or any launch if that is None, and waits until it is gone."""
        for resource in self.resources:
            deadline, complaint = time.monotonic() + patience, ""
            while True:
                try:
                    found = gcloud.describe(resource.describe)
                    owner = launch_of(found) if found else None
                    if owner and launch in (None, owner):
                        gcloud.run(resource.delete)
                    break
                except gcloud.NotFound:
                    break
                except GcloudError as error:
                    # A resource between two states refuses deletion for a while, and a worker may be deleting it too.
                    if time.monotonic() > deadline or "permission" in str(error).lower():
                        raise LaunchError(f"Could not delete {resource.group} {resource.name}: {error}") from None
                    if not complaint:
                        gcloud.say(complaint := f"Cannot delete {resource.name} yet, and will try again: {error}")
                    time.sleep(poll)


class QueuedResource(Slice):
    api = "queued"

    @property
    def resources(self) -> list[Resource]:
        return [Resource("tpus queued-resources", self.name, self.location, ("--force",))]

    @property
    def members_command(self) -> list[str]:
        return Resource("tpus tpu-vm", self.name, self.location).describe

    def create_commands(self, request: Request, launch: Launch, idle_seconds: float) -> list[list[str]]:
        hardware = request.hardware
        if not hardware.generation.runtime:
            raise LaunchError(f"{hardware.name} is not offered as a queued resource. Use --api group.")
        flags = [
            f"--node-id={self.name}",
            f"--accelerator-type={hardware.name}",
            f"--runtime-version={hardware.generation.runtime}",
            f"--description={launch.mark}",
            SCOPES,
            *(["--spot"] if request.spot else []),
        ]
        return [self.resources[0].command("create", *request.merge(flags, self.idle_guard(launch, idle_seconds)))]

    def ssh_command(self, worker: str, script: str) -> list[str]:
        return self.resources[0].command("ssh", f"--worker={worker}", "--quiet", f"--command={script}")

    def _state(self, resource: dict[str, Any]) -> State:
        state = resource.get("state", {})
        name = state.get("state", "STATE_UNSPECIFIED")
        if name in ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING"):
            error = state.get("failedData", {}).get("error", {}).get("message")
            return State(BROKEN, f"{name} ({error})" if error else name)
        if name != "ACTIVE":
            return State(WAITING, name)
        # The queued resource can go on saying ACTIVE after its node has been taken away.
        node = gcloud.describe(self.members_command) or {"state": "DELETED"}
        detail = f"ACTIVE, node {node.get('state')}"
        if node.get("state") == "READY":
            return State(READY, detail, workers=tuple(str(i) for i in range(len(node["networkEndpoints"]))))
        passing = node.get("state") in ("CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING")
        return State(WAITING if passing else BROKEN, detail)


class InstanceGroup(Slice):
    api = "group"

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    @property
    def resources(self) -> list[Resource]:
        # Templates are global and policies regional, while the same NAME may be in use in another zone.
        name, project = f"{self.name}-{self.zone}", f"--project={self.project}"
        return [
            Resource("instance-groups managed", self.name, self.location),
            Resource("instance-templates", name, [project]),
            Resource("resource-policies", name, [f"--region={self.region}", project]),
        ]

    @property
    def members_command(self) -> list[str]:
        return self.resources[0].command("list-instances", "--format=json")

    def create_commands(self, request: Request, launch: Launch, idle_seconds: float) -> list[list[str]]:
        hardware = request.hardware
        if not hardware.generation.machine:
            raise LaunchError(f"{hardware.name} is not offered as an instance group. Use --api queued.")
        group, template, policy = self.resources
        mark = f"--description={launch.mark}"
        machine = [
            f"--machine-type={hardware.machine_type}",
            "--maintenance-policy=TERMINATE",
            "--image-project=ubuntu-os-accelerator-images",
            f"--image-family={hardware.generation.image}",
            "--boot-disk-size=100GB",
            mark,
            SCOPES,
            *(["--provisioning-model=SPOT", "--instance-termination-action=STOP"] if request.spot else []),
        ]
        commands = [template.command("create", *request.merge(machine, self.idle_guard(launch, idle_seconds)))]
        flags = [f"--template={template.name}", f"--size={hardware.hosts}", "--default-action-on-vm-failure=do-nothing"]
        if hardware.hosts > 1:
            topology = f"--accelerator-topology={hardware.topology}"
            commands.append(policy.command("create workload-policy", "--type=HIGH_THROUGHPUT", topology, mark))
            flags += [
                "--target-size-policy-mode=bulk",
                f"--workload-policy=projects/{self.project}/regions/{self.region}/resourcePolicies/{policy.name}",
            ]
        return [*commands, group.command("create", *flags, mark)]

    def ssh_command(self, worker: str, script: str) -> list[str]:
        return ["gcloud", "compute", "ssh", worker, *self.location, "--quiet", f"--command={script}"]

    def _state(self, resource: dict[str, Any]) -> State:
        instances = gcloud.describe(self.members_command) or []
        statuses = [instance.get("instanceStatus", "PENDING") for instance in instances]
        running, size = statuses.count("RUNNING"), resource.get("targetSize", 0)
        errors = {
            error.get("message", "")
            for instance in instances
            for error in instance.get("lastAttempt", {}).get("errors", {}).get("errors", [])
        }
        notes = sorted(set(statuses) - {"RUNNING"}) + sorted(errors)
        detail = "; ".join([f"{running} of {size} instances RUNNING", *notes])
        if not size or set(statuses) & {"STOPPING", "STOPPED", "SUSPENDING", "SUSPENDED", "TERMINATED"}:
            return State(BROKEN, detail)
        if running < size:
            return State(WAITING, detail)
        return State(READY, detail, workers=tuple(sorted(i["instance"].rpartition("/")[2] for i in instances)))


APIS: dict[str, type[QueuedResource] | type[InstanceGroup]] = {"queued": QueuedResource, "group": InstanceGroup}
