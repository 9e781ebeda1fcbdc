"""Start and stop a real NDIF server. It must run in a namespace that has no network but loopback."""

import json
import os
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

HOST = "http://127.0.0.1:8001"
TRUSTED, SANDBOXED = (str(uuid.UUID(int=n)) for n in (0xA11CE, 0xB0B))
DEPLOY = """
import json, sys
from ndif.cli.lib.deploy import deploy
result = deploy(json.loads(sys.argv[1]), on_message=print)
sys.exit(any(own["error"] for own in result["deployments"]))
"""
RESOURCES = {"head": 10, "cuda_memory_bytes": 64 * 10**9, "cpu_memory_bytes": 8 * 10**9}


class Server:
    """`prefix` is its Python environment, and `models` the task of each checkpoint."""

    def __init__(self, prefix, home, models):
        assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
        self.home, self.models, self.started = Path(home), models, []
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks cloud metadata addresses.
        (self.home / "nnsight.yaml").write_text("APP: {PYMOUNT: false}")  # The mount breaks large uploads.
        secret = uuid.uuid4().hex
        self.env = {
            "PATH": f"{Path(prefix).absolute() / 'bin'}:/usr/bin:/bin",
            "HOME": str(home),
            "PYTHONPATH": str(Path(__file__).parent),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "NNSIGHT_CONFIG": str(self.home / "nnsight.yaml"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ADDRESS": "127.0.0.1:6385",
            "GRPC_ENABLE_FORK_SUPPORT": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secret,
            "NDIF_OBJECT_STORE_ACCESS_KEY": "test",
            "NDIF_OBJECT_STORE_SECRET_KEY": secret,
            "NDIF_OBJECT_STORE_URL": "http://127.0.0.1:9000",
            "NDIF_REDIS_URL": "redis://127.0.0.1:6379",
            "NDIF_RAY_ADDRESS": "ray://127.0.0.1:10001",
            "NDIF_HOST": HOST,
            "NDIF_API_URL": HOST,
            "NDIF_INFLUX_ENABLED": "false",
            "NDIF_DEFAULT_DTYPE": "float32",
            "NDIF_MODEL_IMPORT_PATH": "cpu_actor.Actor",
            "NDIF_SANDBOX_POOL_SIZE": "1",
            "NDIF_STATUS_TTL_S": "2",
            "KEY_TAGS": json.dumps({TRUSTED: "trusted", SANDBOXED: None}),
        }
        self.run("ray", "get-auth-token", "--generate")

    def start(self):
        self.launch("redis-server", "--bind", "127.0.0.1", "--save", "", port=6379)
        s3 = ["-s3", "-s3.port=9000", "-s3.port.iceberg=0", "-volume.port=8380", "-master.volumeSizeLimitMB=64"]
        self.launch("weed", "server", "-ip=127.0.0.1", "-master.telemetry=false", f"-dir={self.home}", *s3)
        ray = ["--node-ip-address=127.0.0.1", "--port=6385", "--num-gpus=1", "--dashboard-host=127.0.0.1"]
        ray += ["--disable-usage-stats", "--object-store-memory=500000000", f"--resources={json.dumps(RESOURCES)}"]
        self.launch("ray", "start", "--head", "--block", *ray, port=10001)
        self.run("python", "-m", "ndif.services.ray.deployments.controller.controller")
        config = "python:ndif.services.api.gunicorn_conf"
        self.launch("gunicorn", "--config", config, "--bind", "127.0.0.1:8001", "keyed_app:app", port=8001)
        self.wait(lambda: httpx.get(f"{HOST}/connected", timeout=60).raise_for_status())
        self.run("python", "-c", DEPLOY, json.dumps([self.spec(*model) for model in self.models.items()]))

    def spec(self, name, task):
        key = json.dumps({"repo_id": name, "revision": None, "task": task})
        key = f"nnsight.modeling.transformers.TransformersModel:{key}"
        return {"checkpoint": name, "model_key": key, "size_bytes": 10**9, "dtype": "float32"}

    def stop(self):
        """Kills what it started and all their descendants, as a crash would."""
        own = [psutil.Process(process.pid) for process in self.started if process.poll() is None]
        everyone = own + [child for process in own for child in process.children(recursive=True)]
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(everyone, timeout=10)
        self.started = []

    def launch(self, *command, port=None):
        with (self.home / f"{command[0]}.log").open("ab") as log:
            self.started.append(subprocess.Popen(command, env=self.env, cwd=self.home, stdout=log, stderr=log))
        if port:
            self.wait(lambda: socket.create_connection(("127.0.0.1", port)).close())

    def run(self, *command):
        done = subprocess.run(command, env=self.env, cwd=self.home, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr

    def wait(self, attempt):
        for _ in range(600):
            assert all(process.poll() is None for process in self.started), f"A service died. See {self.home}/*.log"
            with suppress(OSError, httpx.HTTPError):
                return attempt()
            time.sleep(0.5)
        raise TimeoutError(f"The server did not come up. See {self.home}/*.log")
