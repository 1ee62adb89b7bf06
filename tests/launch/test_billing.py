"""No way out of a command leaves a slice billing, unless a message names it and a command that does delete it."""

import signal
import subprocess

import pytest

from tests.launch.test_runs import PROMISE, STARTED


def held(cloud, up):
    return (cloud.folder / "held").exists()


def says(text):
    return lambda cloud, up: text in up.output()


# The fake cloud's wishes, the launcher's flags, and how to tell that the moment has come.
MOMENTS = {
    "creating": ({"hold": "create"}, [], held),
    "waiting": ({"lives": [["WAITING_FOR_RESOURCES"]]}, [], says("WAITING_FOR_RESOURCES")),
    "provisioning": ({"lives": [["PROVISIONING"]]}, [], says("PROVISIONING")),
    "connecting": ({"hold": "ssh"}, [], held),
    "checking": ({"checks": [["wait"]]}, [], lambda cloud, up: cloud.checks(0)),
    "training": ({"acts": [["wait:never"]]}, [], lambda cloud, up: cloud.starts(0)),
    "clearing a lost slice": ({"lives": [["SUSPENDING"]]}, [], says("run: it is being taken away")),
    "withdrawing": ({"lives": [["PROVISIONING"]]}, ["--max-wait=0.001"], says("Waiting to delete")),
    "deleting": ({"hold": "delete", "workers_may_delete": False}, ["--skip-check"], held),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.slow
def test_ctrl_c_names_the_slice_and_a_command_that_deletes_it(cloud, moment):
    wishes, flags, has_come = MOMENTS[moment]
    cloud.setup(**wishes)
    up = cloud.start_up(*flags, tpu="v4-8")
    cloud.wait_for(lambda: has_come(cloud, up))
    up.send_signal(signal.SIGINT)

    last_words = cloud.end(up, 130).partition("Interrupted.")[2]
    assert "run (v4-8) in us-central2-b" in last_words and "BILLING" in last_words
    assert cloud.resources() == ["queued.run"]
    cloud.setup()
    cloud.move_to("ACTIVE")
    cloud.stop_paying(last_words)


@pytest.mark.parametrize(("verb", "hold"), [("up", "describe"), ("down", "describe"), ("down", "delete")])
def test_ctrl_c_in_a_later_command_names_the_slice_that_an_earlier_one_left(cloud, verb, hold):
    leave_a_request(cloud)
    cloud.setup(hold=hold)
    process = cloud.start_up() if verb == "up" else cloud.start("down", "run")
    cloud.wait_for(lambda: held(cloud, process))
    process.send_signal(signal.SIGINT)
    output = cloud.end(process, 130 if verb == "up" else 1)
    assert "BILLING" in output
    cloud.setup()
    cloud.stop_paying(output)


def leave_a_request(cloud, *flags):
    """Leaves a queued resource waiting for capacity, with no launcher."""
    wishes = {"worker_gcloud": cloud.wish("worker_gcloud"), "boots_early": cloud.wish("boots_early")}
    cloud.setup(lives=[["WAITING_FOR_RESOURCES"]], **wishes)
    up = cloud.start_up(*flags)
    cloud.wait_for(lambda: "WAITING_FOR_RESOURCES" in up.output())
    up.terminate()
    assert "with no training on it" in cloud.end(up, 130)


def test_a_deletion_waits_out_two_hours_of_provisioning(cloud):
    # Two hours are twelve times the usual patience, and here each look takes at least one patience.
    cloud.setup(lives=[["PROVISIONING"] * 16 + ["ACTIVE"]])
    output = cloud.up("--max-wait", "0.001", "--patience", "0.1", code=1)
    assert "no capacity within --max-wait" in output and "refuses a deletion while it is PROVISIONING" in output
    assert "To stop paying" in output.partition("Waiting to delete run")[2]
    assert not cloud.calls("ssh") and cloud.resources() == []


def test_max_wait_withdraws_the_request_and_is_given_to_google(cloud):
    cloud.setup(lives=[["WAITING_FOR_RESOURCES"]])
    assert "no capacity within --max-wait" in cloud.up("--max-wait", "0.1", code=1)
    assert "--valid-until-duration=1s" in cloud.calls("create")[0] and cloud.resources() == []


def test_a_request_that_google_ends_at_max_wait_is_not_made_again(cloud):
    cloud.setup(lives=[["FAILED"], ["FAILED"]])
    assert "no capacity within --max-wait" in cloud.up("--max-wait", "0.001", "--retries", "1", code=1)
    assert len(cloud.calls("create")) == 1 and cloud.resources() == []


def test_a_request_that_fails_for_lack_of_addresses_is_not_made_again(cloud):
    cloud.setup(addresses_in_use=7)
    output = cloud.up("--retries", "1", code=1)
    assert "of which 7 are in use" in output and "--internal-ips" in output.partition("Failed:")[2]
    assert len(cloud.calls("create")) == 1 and cloud.resources() == []


def test_a_refused_deletion_says_that_the_slice_still_bills(cloud):
    cloud.setup(lives=[["WAITING_FOR_RESOURCES"]], refuse=[["delete", "launcher", "PERMISSION_DENIED"]])
    output = cloud.up("--max-wait", "0.001", code=1)
    assert "Could not delete" in output and "BILLING" in output
    output = cloud.command("down", "run", code=1)
    assert "run may STILL BE BILLING" in output
    cloud.setup()
    cloud.stop_paying(output)


def test_an_expired_login_is_named_and_waited_for(cloud):
    wishes = {"acts": [["wait:go"]], "workers_may_delete": False}
    cloud.setup(**wishes)
    up = cloud.start_up(tpu="v4-8")
    cloud.wait_for(lambda: STARTED in up.output())
    cloud.setup(**wishes, expired_login=True)
    cloud.wait_for(lambda: "gcloud auth login" in up.output())
    assert "Cannot reach Google Cloud" not in up.output()

    for output in (up.output(), cloud.command("down", "run", code=1), cloud.up(tpu="v4-8", code=1)):
        assert "login has expired" in output and "BILLING" in output and "down run --zone=us-central2-b" in output
    cloud.setup(**wishes)
    (cloud.folder / "go").touch()
    cloud.end(up, 0)
    assert cloud.resources() == []


def test_a_deletion_outlasts_an_expired_login(cloud):
    cloud.setup(lives=[["PROVISIONING"]])
    up = cloud.start_up("--max-wait", "0.001", "--patience", "0.01")
    cloud.wait_for(lambda: "delete run" in up.output())
    cloud.setup(expired_login=True)
    looks = len(cloud.calls())
    cloud.wait_for(lambda: len(cloud.calls()) > looks + 3 or up.poll() is not None)
    assert "To stop paying" in up.output().partition("login has expired")[2]
    cloud.move_to("FAILED")
    cloud.setup()
    cloud.end(up, 1)
    assert cloud.resources() == []


@pytest.mark.parametrize("tpu", ["v4-8", "tpu7x-8"])
def test_workers_release_their_slice_without_gcloud(cloud, tpu):
    cloud.setup(worker_gcloud="old", refuse=[["compute", "worker", "Invalid choice"]], acts=[["wait:go"]])
    up = cloud.start_up(tpu=tpu)
    cloud.wait_for(lambda: PROMISE in up.output() and cloud.starts(0))
    up.send_signal(signal.SIGINT)
    assert "releases itself" in cloud.end(up, 130)

    (cloud.folder / "go").touch()
    cloud.wait_for(lambda: cloud.calls("delete", "worker"))
    assert cloud.calls("delete") == [["rest", "delete"]]
    cloud.wait_for(lambda: not {"queued.run", "group.run"} & set(cloud.resources()))


@pytest.mark.parametrize("tpu", ["v4-8", pytest.param("tpu7x-8", marks=pytest.mark.slow)])
def test_self_release_is_not_promised_for_a_slice_without_the_right(cloud, tpu):
    cloud.setup(workers_may_delete=False, acts=[["wait:go"]])
    up = cloud.start_up(tpu=tpu)
    cloud.wait_for(lambda: "trainer 0" in up.output())
    up.send_signal(signal.SIGINT)
    output = cloud.end(up, 130)
    assert PROMISE not in output and "releases itself" not in output
    assert "Keep this command running" in output and "may go on billing" in output

    (cloud.folder / "go").touch()
    (log,) = cloud.folder.glob("buckets/bucket/run/launch/*/logs/0.log")
    cloud.wait_for(lambda: "Could not release run, which is STILL BILLING" in log.read_text())
    cloud.stop_paying(log.read_text())


@pytest.mark.slow
def test_a_gcloud_that_appears_late_on_the_workers_is_waited_for(cloud):
    cloud.setup(worker_gcloud="late")
    assert "no gcloud yet" in cloud.up(tpu="v4-16")


def test_a_gcloud_too_old_to_fetch_the_code_does_not_keep_a_slice_billing(cloud):
    cloud.setup(worker_gcloud="ancient")
    assert "Invalid choice: 'storage'" in cloud.up("--poll", "0.01", tpu="v4-8", code=1)
    assert cloud.resources() == []


def test_a_slice_that_arrives_with_nobody_to_start_it_releases_itself_without_gcloud(cloud):
    cloud.setup(worker_gcloud="late")
    leave_a_request(cloud, "--patience", "0.05")
    cloud.move_to("ACTIVE")
    cloud.command("status", "run")  # The fake boots a host when it is looked at.
    cloud.wait_for(lambda: not cloud.resources())
    assert cloud.calls("delete") == [["rest", "delete"]]


def test_the_guards_clock_starts_when_the_slice_is_ready(cloud):
    cloud.setup(boots_early=True)
    leave_a_request(cloud, "--patience", "0.05")
    cloud.move_to("PROVISIONING")
    cloud.command("status", "run")
    cloud.wait_for(lambda: len(cloud.calls(caller="worker")) > 15)
    assert not cloud.calls("delete")

    cloud.move_to("ACTIVE")
    cloud.wait_for(lambda: not cloud.resources())
    assert len(cloud.calls("ACTIVE", "worker")) > 10  # It looks ten times in the time that it allows.


def test_the_guard_leaves_a_host_with_a_worker_alone(cloud):
    cloud.setup(acts=[["wait:never"]])
    up = cloud.start_up(tpu="v4-8")
    cloud.wait_for(lambda: cloud.starts(0))
    up.kill()
    (launch,) = cloud.folder.glob("buckets/bucket/run/launch/*")
    (script,) = cloud.folder.glob("hosts/0/0/bertjax-guard.*/guard.py")
    look = (
        "import guard, sys, vm; "
        "slice = vm.OwnSlice('group', 'project', 'us-central2-b', 'run'); "
        "print(guard.is_idle(slice, sys.argv[1]), guard.is_idle(slice, 'another'))"
    )
    found = subprocess.check_output(["python3", "-c", look, f"bertjax-{launch.name}"], cwd=script.parent, env=cloud.env)
    assert found == b"False True\n"
