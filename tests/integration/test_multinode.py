"""Two torchrun nodes, each in a network namespace whose host name resolves to loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file
from support.parity import assert_close
from support.waiting import TIMEOUT_SECONDS, wait_until

import clozekit
from clozekit.schemas.manifest import WORK_DIRECTORY
from clozekit.storage.output_directory import list_checkpoints

ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def run_ip_command(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def start_node(tmp_path):
    namespaces = [f"clozekit-{os.getpid()}-{rank}" for rank in range(2)]

    def start_process(rank, arguments):
        # As on Debian, each node maps its own name to 127.0.1.1.
        hosts_file = tmp_path / f"hosts-{rank}"
        hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{rank}\n{ADDRESSES[1 - rank]} node{1 - rank}\n")
        setup = f'hostname node{rank} && mount --bind "$0" /etc/hosts && exec "$@"'
        isolation = ["ip", "netns", "exec", namespaces[rank], "unshare", "--uts", "sh", "-c", setup, hosts_file]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        process = subprocess.Popen(
            [*isolation, *torchrun, "--master-addr=node0", "-m", "clozekit", *arguments],
            env={name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        cleanup.callback(process.terminate)
        return process

    with ExitStack() as cleanup:
        try:
            for namespace in namespaces:
                run_ip_command(f"netns add {namespace}")
                cleanup.callback(run_ip_command, f"netns delete {namespace}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and permission to create network namespaces")
        run_ip_command(f"link add eth0 netns {namespaces[0]} type veth peer name eth0 netns {namespaces[1]}")
        for namespace, address in zip(namespaces, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run_ip_command(f"-netns {namespace} {command}")
        yield start_process


@pytest.mark.slow
def test_two_nodes_resume_after_sigterm_and_match_single_process(
    start_node, corpus_path, tokenizer_directory, tmp_path
):
    options = {"corpus": corpus_path, "tokenizer": tokenizer_directory, "arch": "bert", "layers": 1, "width": 32}
    options |= {"max_length": 32, "steps": 300, "batch_size": 3, "device": "cpu", "precision": "fp32", "dropout": 0}
    options |= {"adam_epsilon": 1e-4}
    expected = clozekit.pretrain(out=tmp_path / "expected", **options)
    output_directory = tmp_path / "model"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["pretrain", "--json", f"--out={output_directory}", *flags]

    nodes = [start_node(rank, [*arguments, "--save-every=10"]) for rank in range(2)]
    wait_until(lambda: list_checkpoints(output_directory / WORK_DIRECTORY / "scratch") or nodes[0].poll() is not None)
    assert nodes[0].poll() is None, nodes[0].stderr.read()
    nodes[1].send_signal(signal.SIGTERM)
    stderr = [node.communicate(timeout=TIMEOUT_SECONDS)[1] for node in nodes]
    assert "Stopped, and saved" in stderr[0], stderr

    nodes = [start_node(rank, arguments) for rank in range(2)]
    (output, stderr), _ = (node.communicate(timeout=TIMEOUT_SECONDS) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], stderr
    assert json.loads(output)["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], rel=1e-4)
    weights = load_file(output_directory / "model.safetensors")
    for name, expected_weight in load_file(tmp_path / "expected/model.safetensors").items():
        assert_close(weights[name], expected_weight, name, tolerance=1e-3)
