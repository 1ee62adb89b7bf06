"""Deletes a slice, for as long as that takes."""

import time
from contextlib import suppress

import gcloud
from gcloud import GcloudError, LaunchError, LoginExpired, News
from records import Launch
from slices import Resource, Slice, launch_of

# Google refuses to delete a queued resource in these states. Each ends by itself, and the first two end in billing.
UNDELETABLE = {
    "CREATING": "is still being created",
    "PROVISIONING": "is being set up, which can take an hour or two",
    "SUSPENDING": "is being taken away",
    "DELETING": "is already being deleted",
}


def delete(slice: Slice, launch: Launch | None, poll: float, patience: float) -> None:
    """Deletes what `launch` created, or any launch if that is None, and waits until it is gone.

    A passing state and an expired login are waited out with no limit. Other errors are tried for `patience` seconds.
    """
    if_interrupted = f"If you interrupt this, {slice.name} may be left BILLING.\n  {slice.how_to_stop_paying}"
    news = News()
    for resource in slice.resources:
        errors_began = None
        while True:
            try:
                obstacle = _try_once(resource, launch)
                errors_began = None
            except LoginExpired as error:
                obstacle = f"{error} Do so in another terminal."
                errors_began = None
            except GcloudError as error:
                obstacle = str(error)
                errors_began = errors_began or time.monotonic()
                if "permission" in obstacle.lower() or time.monotonic() - errors_began > patience:
                    raise LaunchError(f"Could not delete {resource.group} {resource.name}: {error}") from None
            if not obstacle:
                break
            news.say(f"Waiting to delete {resource.name}: {obstacle}\n  {if_interrupted}")
            time.sleep(poll)


def _try_once(resource: Resource, launch: Launch | None) -> str | None:
    """Returns why the deletion has to wait, or None if nothing of the launch's is left."""
    found = gcloud.describe(resource.describe)
    if not found:
        return None
    owner = launch_of(found)
    if not owner or launch not in (None, owner):
        return None
    state = found.get("state", {}).get("state")
    if state in UNDELETABLE:
        return f"it {UNDELETABLE[state]}, and Google refuses a deletion while it is {state}."
    with suppress(gcloud.NotFound):  # A worker was quicker.
        gcloud.run(resource.delete)
    return None
