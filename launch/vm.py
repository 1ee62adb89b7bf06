"""What a slice's VM asks of Google directly: its metadata, and the deletion of its own slice.

None of it goes through gcloud. The image's copy may be too old to delete a queued resource, and is missing for a while
after boot. The startup script carries this file with it, so it imports nothing from its neighbours.
"""

import http.client
import json
import os
import urllib.error
import urllib.request
from typing import Any, NamedTuple

TIMEOUT_SECONDS = 60
GROUP_DELETION = "compute.instanceGroupManagers.delete"


class ApiError(Exception):
    def __init__(self, message: str, code: int | None = None, status: str = "") -> None:
        super().__init__(message)
        self.code = code  # HTTP's; None if no answer came.
        self.status = status  # Google's name for the error, such as PERMISSION_DENIED.


def metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    request = urllib.request.Request(f"http://{host}/computeMetadata/v1/{path}", headers={"Metadata-Flavor": "Google"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return _send(without_proxy, request).decode()


def worker_number() -> int | None:
    """Returns the number that JAX will give this host, or None if Google has assigned none."""
    try:
        number = metadata("instance/attributes/agent-worker-number").strip()
    except ApiError as error:
        if error.code == 404:
            return None
        raise
    return int(number) if number.isdecimal() else None


class OwnSlice(NamedTuple):
    """The slice that this VM is part of."""

    api: str  # "queued" or "group".
    project: str
    zone: str
    name: str

    def delete(self) -> None:
        """Google completes this although the caller goes down with the slice."""
        if self.api == "queued":
            _call("DELETE", f"{self._queued_url()}?force=true")
        else:
            _call("DELETE", self._group_url("v1"))

    def prove_right_to_delete(self) -> None:
        """Raises an ApiError unless Google confirms that `delete` is allowed. Deletes nothing that is running."""
        if self.api == "queued":
            # Without force, Google keeps a queued resource that has nodes. It checks the caller's right first, and then
            # refuses: at once, or in the operation that it returns.
            try:
                _call("DELETE", self._queued_url())
            except ApiError as error:
                if error.status != "FAILED_PRECONDITION":
                    raise
        else:
            answer = _call("POST", f"{self._group_url('beta')}/testIamPermissions", {"permissions": [GROUP_DELETION]})
            if GROUP_DELETION not in answer.get("permissions", []):
                raise ApiError(f"The slice's service account lacks the permission {GROUP_DELETION}.")

    def is_provisioning(self) -> bool:
        """A queued resource's hosts can be up long before it is ready. A group is asked for all of its at once."""
        if self.api != "queued":
            return False
        resource = _call("GET", self._queued_url())
        return resource.get("state", {}).get("state") == "PROVISIONING"

    def _queued_url(self) -> str:
        return f"{_endpoint('tpu')}/v2/projects/{self.project}/locations/{self.zone}/queuedResources/{self.name}"

    def _group_url(self, version: str) -> str:
        place = f"projects/{self.project}/zones/{self.zone}"
        return f"{_endpoint('compute')}/compute/{version}/{place}/instanceGroupManagers/{self.name}"


def _endpoint(service: str) -> str:
    return os.environ.get("BERTJAX_API_ENDPOINT", f"https://{service}.googleapis.com")


def _call(method: str, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """Calls a REST method as the VM's service account."""
    try:
        token = json.loads(metadata("instance/service-accounts/default/token"))["access_token"]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, headers, method=method)
        return json.loads(_send(urllib.request.build_opener(), request))
    except (ValueError, KeyError):
        raise ApiError(f"{method} {url}: the answer, or the VM's token, was not the JSON expected.") from None


def _send(opener: urllib.request.OpenerDirector, request: urllib.request.Request) -> bytes:
    what = f"{request.get_method()} {request.full_url}"
    try:
        with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        details = _details(error)
        message = details.get("message", error.reason)
        raise ApiError(f"{what}: {error.code} {message}", error.code, details.get("status", "")) from None
    except (OSError, http.client.HTTPException) as error:
        raise ApiError(f"{what}: {error}") from None


def _details(error: urllib.error.HTTPError) -> dict[str, Any]:
    try:
        return dict(json.load(error)["error"])
    except (ValueError, KeyError, TypeError, OSError, http.client.HTTPException):
        return {}
