"""Running the programs that check the chart, and reading what it renders."""

import json
import os
import subprocess
from functools import cache

import yaml

from tests.support.fleet import ROOT
from tests.support.programs import require_program

CHART = ROOT / "helm/fanout"
EVERYTHING = yaml.safe_load((ROOT / "tests/deploy/everything.yaml").read_text())


def run(name, *arguments, given=None):
    """Run a program from .tools/bin or the PATH, cut off from any cluster."""
    path = require_program(name, ".ci/install-chart-tools")
    environment = os.environ | {"KUBECONFIG": os.devnull}
    return subprocess.run([path, *arguments], input=given, capture_output=True, text=True, env=environment)


def output(name, *arguments, given=None):
    done = run(name, *arguments, given=given)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def objects(text):
    """The objects in a YAML stream, by "Kind/name"."""
    found = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
    named = {f"{each['kind']}/{each['metadata']['name']}": each for each in found}
    assert len(named) == len(found), "two objects have one name"
    return named


def render(values=None, *options, helm="helm", release="demo"):
    return objects(_template(helm, release, json.dumps(values or {}), options))


@cache
def _template(helm, release, values, options):
    return output(helm, "template", release, CHART, "--namespace=batch", "--values=-", *options, given=values)


def pod(workload):
    """The pod template of a workload, or None for any other object."""
    if workload["kind"] == "Pod":
        return workload
    spec = workload.get("spec", {})
    return spec.get("jobTemplate", workload).get("spec", {}).get("template")


def container(workload):
    [only] = pod(workload)["spec"]["containers"]
    return only


def environment(workload):
    """Each variable's value, or the (secret, key) that it comes from."""
    found = {}
    for variable in container(workload)["env"]:
        assert variable["name"] not in found
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        found[variable["name"]] = (source["name"], source["key"]) if source else variable["value"]
    return found
