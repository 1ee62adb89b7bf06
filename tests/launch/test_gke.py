"""The JobSet example, read by the rules that Kubernetes documents. No cluster is involved."""

from pathlib import Path

import pytest
import yaml

JOBSET = yaml.safe_load((Path(__file__).parents[2] / "launch/gke.yaml").read_text())["spec"]
JOB = JOBSET["replicatedJobs"][0]["template"]["spec"]


def matches(rule, code, disrupted):
    if codes := rule.get("onExitCodes"):
        assert codes["containerName"] == JOB["template"]["spec"]["containers"][0]["name"]
        return (code in codes["values"]) == (codes["operator"] == "In")
    return disrupted and rule["onPodConditions"][0]["type"] == "DisruptionTarget"


@pytest.mark.parametrize(
    ("code", "disrupted", "expected"),
    [(75, False, "RestartJobSet"), (137, True, "RestartJobSet"), (1, False, "FailJobSet"), (137, False, "FailJobSet")],
)
def test_failure_policy_honours_the_exit_codes(code, disrupted, expected):
    action = next((r["action"] for r in JOB["podFailurePolicy"]["rules"] if matches(r, code, disrupted)), "Count")
    assert JOB["backoffLimit"] == 0
    reason = {"FailJob": "PodFailurePolicy", "Count": "BackoffLimitExceeded"}[action]
    rules = JOBSET["failurePolicy"]["rules"]
    assert next((r["action"] for r in rules if reason in r["onJobFailureReasons"]), "RestartJobSet") == expected
