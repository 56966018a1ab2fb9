"""A `Workload` as Kubernetes objects: a Deployment, its Service, and what they need."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ttmodel.export.formats.cluster import ClusterOptions
from ttmodel.export.formats.pod_plan import PodContents, get_blob_location, make_plan
from ttmodel.export.formats.yaml_writer import LiteralBlock, drop_empty_fields, dump_documents
from ttmodel.launch import labels
from ttmodel.launch.launch import DEFAULT_SHM_BYTES
from ttmodel.launch.model_files import HF_HOME
from ttmodel.launch.readiness_probe import DEFAULT_HEALTH_PATH
from ttmodel.launch.vendors import ResourceRequirements, get_resource_requirements
from ttmodel.launch.workload import GRACE_SECONDS, STARTUP_TIMEOUT_SECONDS, WEIGHTS_ROOT, Workload
from ttmodel.manifest.cache_key import compute_fingerprint
from ttmodel.manifest.kinds import KINDS
from ttmodel.utils import resources

PORT = 8000
USER = 1000
FIRST_UNPRIVILEGED_PORT = 1024
PROBE_SECONDS = 10
DEFAULT_WEIGHTS_BYTES = 100 << 30
HELPER_ROOT = "/@tt-model"
"""A path in a manifest cannot contain `@`, so it cannot conflict with this one."""
HELPER_COMMAND = ("python3", "-I", f"{HELPER_ROOT}/files")

Json = dict[str, Any]


def render_objects(workload: Workload, cluster: ClusterOptions, contents: PodContents) -> str:
    """Return the YAML documents that deploy `workload`."""
    return render_all_objects([(workload, cluster, contents)])


def render_all_objects(servers: Iterable[tuple[Workload, ClusterOptions, PodContents]]) -> str:
    """Return the YAML documents that deploy all of `servers`."""
    header = "# Written by `tt-model export kubernetes`. Run `kubectl apply -f` on it.\n"
    objects = []
    for workload, cluster, contents in servers:
        objects += _ObjectBuilder(workload, cluster, contents).build_objects()
    return header + dump_documents(objects)


def needs_python(workload: Workload, contents: PodContents) -> bool:
    """Return whether the pod runs the helper. Only a custom server without weights and side files does not.

    The helper also migrates persistent directories, provided that the server's command shows that the image has Python.
    """
    downloads = contents.weights or contents.optional_weights or workload.manifest.extensions.side_files
    can_migrate = workload.manifest.extensions.persistent and workload.command_template[0] in ("python", "python3")
    return bool(downloads or can_migrate) or not KINDS[workload.manifest.kind].is_custom


def compute_volume_gib(contents: PodContents) -> int:
    """Return a volume size in GiB for the weights, the tensors converted from them, and an update of either."""
    weights = DEFAULT_WEIGHTS_BYTES if contents.weights_bytes is None else contents.weights_bytes
    return math.ceil(3 * weights / (1 << 30)) + 10


@dataclass
class _ObjectBuilder:
    """Builds the Kubernetes objects of one server."""

    workload: Workload
    cluster: ClusterOptions
    contents: PodContents

    def build_objects(self) -> list[Json]:
        objects = []
        if self.has_helper:
            objects.append(self.config_map)
        if not self.cluster.volume_claim:
            objects.append(self.volume_claim)
        if self.requirements.claim:
            objects.append(self.device_claim)
        objects.append(self._build_object("apps/v1", "Deployment", self.name, spec=self._build_deployment_spec()))
        port = {"name": "http", "port": PORT, "targetPort": "http"}
        objects.append(
            self._build_object("v1", "Service", self.name, spec={"selector": self.selector, "ports": [port]})
        )
        return objects

    @cached_property
    def name(self) -> str:
        return self.cluster.get_resource_name(self.workload)

    @cached_property
    def has_helper(self) -> bool:
        return needs_python(self.workload, self.contents)

    @cached_property
    def port(self) -> int:
        return self.workload.get_container_port(PORT)

    @cached_property
    def probe_target(self) -> str:
        """The port and the health path that the helper probes."""
        return f"{self.port}{self.workload.manifest.extensions.health or ''}"

    @cached_property
    def selector(self) -> Json:
        return {"app.kubernetes.io/name": "tt-model", "app.kubernetes.io/instance": self.name}

    @cached_property
    def requirements(self) -> ResourceRequirements:
        return get_resource_requirements(self.workload.manifest.arch, self.workload.profile, self.cluster.devices)

    @cached_property
    def config_map(self) -> Json:
        """The helper and its plan. The name depends on the content, so running pods keep their version of both."""
        deployment = ".".join(filter(None, (self.name, self.cluster.namespace)))
        data = {"plan.json": LiteralBlock(make_plan(self.workload, self.contents, deployment))}
        for path in sorted(resources.get_resource_directory("images").glob("in_pod/*.py")):
            data[path.name] = LiteralBlock(path.read_text())
        name = f"{self.name}-{compute_fingerprint(data)[:10]}"
        return self._build_object("v1", "ConfigMap", name, immutable=True, data=data)

    @cached_property
    def volume_claim(self) -> Json:
        """The PersistentVolumeClaim. Its access mode is immutable, so each mode has a different name."""
        is_shared = self.cluster.replicas > 1
        suffix = "shared" if is_shared else "data"
        mode = "ReadWriteMany" if is_shared else "ReadWriteOnce"
        size = {"requests": {"storage": f"{compute_volume_gib(self.contents)}Gi"}}
        spec = drop_empty_fields(accessModes=[mode], storageClassName=self.cluster.storage_class, resources=size)
        return self._build_object("v1", "PersistentVolumeClaim", f"{self.name}-{suffix}", spec=spec)

    @cached_property
    def device_claim(self) -> Json:
        """The ResourceClaimTemplate. It is immutable, so its name depends on its content."""
        name = f"{self.name}-{compute_fingerprint(self.requirements.claim)[:10]}"
        spec = {"spec": {"devices": self.requirements.claim}}
        return self._build_object("resource.k8s.io/v1", "ResourceClaimTemplate", name, spec=spec)

    def _build_object(self, version: str, kind: str, name: str, **fields: object) -> Json:
        annotations = {labels.REPO: self.workload.package, labels.PROFILE: self.workload.profile.name}
        annotations |= self.cluster.annotations
        metadata = drop_empty_fields(
            name=name, namespace=self.cluster.namespace, labels=self.selector, annotations=annotations
        )
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def _build_deployment_spec(self) -> Json:
        return {
            "replicas": self.cluster.replicas,
            "selector": {"matchLabels": self.selector},
            # An extra pod would wait forever for the devices of the pod that it replaces.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
            "progressDeadlineSeconds": 2 * STARTUP_TIMEOUT_SECONDS,
            "template": {"metadata": {"labels": self.selector}, "spec": self._build_pod_spec()},
        }

    def _build_pod_spec(self) -> Json:
        security_context: Json = {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        if self.port < FIRST_UNPRIVILEGED_PORT:
            security_context["sysctls"] = [{"name": "net.ipv4.ip_unprivileged_port_start", "value": str(self.port)}]
        spec: Json = {
            # A Service named `vllm` would set VLLM_PORT, which vLLM reads.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "securityContext": security_context,
        }
        if self.cluster.pull_secret:
            spec["imagePullSecrets"] = [{"name": self.cluster.pull_secret}]
        if self.cluster.runtime_class:
            spec["runtimeClassName"] = self.cluster.runtime_class
        if self.requirements.claim:
            spec["resourceClaims"] = [{"name": "devices", "resourceClaimTemplateName": _get_name(self.device_claim)}]
        if self.requirements.resources:
            spec["tolerations"] = [
                {"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in self.requirements.resources
            ]
        if self.has_helper:
            spec["initContainers"] = [self._build_fetch_container()]
        spec["containers"] = [self._build_server_container()]
        spec["volumes"] = self._build_volumes()
        return spec

    def _build_fetch_container(self) -> Json:
        contents = self.contents
        pull_secret = self.cluster.pull_secret
        env = self._build_env(contents.fetch_env, contents.fetch_secrets)
        if "HF_TOKEN" not in contents.fetch_secrets:
            env.append(_make_secret_variable("HF_TOKEN", self.cluster.secret or self.name, "HF_TOKEN", optional=True))
        if pull_secret and contents.has_registry_files:
            env.append(_make_secret_variable("REGISTRY_LOGINS", pull_secret, ".dockerconfigjson"))
        return self._build_container(
            "fetch",
            [*HELPER_COMMAND, "prepare", f"{HELPER_ROOT}/files/plan.json", f"{HELPER_ROOT}/volume", HF_HOME],
            [{"name": "data", "mountPath": f"{HELPER_ROOT}/volume"}],
            env=env,
            resources={"requests": {"cpu": "100m", "memory": "128Mi"}},
        )

    def _build_server_container(self) -> Json:
        requirements = self.requirements
        command = list(self.workload.get_container_command(PORT))
        if self.has_helper:
            command = [*HELPER_COMMAND, "boot", f"{HELPER_ROOT}/boot", self.probe_target, *command]
        mounts = [*self._build_data_mounts(), {"name": "shm", "mountPath": "/dev/shm"}]
        limits: Json = dict(requirements.resources)
        hugepages = requirements.hugepages
        if hugepages:
            mounts.append({"name": "hugepages", "mountPath": hugepages.directory})
            limits[f"hugepages-{hugepages.size}"] = f"{hugepages.gib}Gi"
        claims = [{"name": "devices"}] if requirements.claim else None
        probe = {**self._build_probe_handler(), "periodSeconds": PROBE_SECONDS, "timeoutSeconds": PROBE_SECONDS}
        return self._build_container(
            "server",
            command,
            mounts,
            requirements.capabilities,
            env=self._build_env({**self.workload.env, **requirements.env}, self.workload.secrets),
            ports=[{"name": "http", "containerPort": self.port}],
            # Hugepages are granted only together with a request for memory or CPU.
            resources=drop_empty_fields(requests={"cpu": "1", "memory": "1Gi"}, limits=limits, claims=claims),
            startupProbe=probe | {"failureThreshold": STARTUP_TIMEOUT_SECONDS // PROBE_SECONDS},
            readinessProbe=probe | {"failureThreshold": 3},
        )

    def _build_data_mounts(self) -> list[Json]:
        """Return the server's mounts of the persistent volume."""
        writable = dict(self.contents.cache_directories)
        read_only = {}
        if self.has_helper:
            writable[f"{HELPER_ROOT}/boot"] = self.contents.startup_state_path
            read_only[WEIGHTS_ROOT] = "hub"
            for file in self.workload.manifest.extensions.side_files:
                read_only[file.path] = get_blob_location(file)
        return [
            {"name": "data", "mountPath": path, "subPath": location, **drop_empty_fields(readOnly=path in read_only)}
            for path, location in (writable | read_only).items()
        ]

    def _build_probe_handler(self) -> Json:
        """Return the probe's handler. The kubelet's HTTP probe needs a success, sends no key, and cannot read logs."""
        probe = self.workload.readiness_probe
        declared_path = self.workload.manifest.extensions.health
        http_handler = {"httpGet": {"path": probe.path, "port": self.port}}
        if not self.has_helper:
            return http_handler if probe.health_path else {"tcpSocket": {"port": self.port}}
        needs_key = self.workload.has_key and probe.path != DEFAULT_HEALTH_PATH
        if (declared_path or probe.kind.serves_openai) and not needs_key:
            return http_handler
        return {"exec": {"command": [*HELPER_COMMAND, "answers", self.probe_target]}}

    def _build_container(
        self, name: str, command: list[str], mounts: list[Json], capabilities: Iterable[str] = (), **fields: object
    ) -> Json:
        container: Json = {"name": name, "image": self.contents.image}
        arguments = [_escape_variables(argument) for argument in command]
        # `args` are passed to the image's entrypoint, and `command` replaces the entrypoint.
        if self.workload.manifest.replaces_entrypoint:
            container["command"] = [arguments.pop(0)]
        container["args"] = arguments
        common_mounts: list[Json] = []
        if self.has_helper:
            common_mounts.append({"name": "files", "mountPath": f"{HELPER_ROOT}/files", "readOnly": True})
        common_mounts.append({"name": "hf", "mountPath": HF_HOME})
        return {
            **container,
            **fields,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": drop_empty_fields(drop=["ALL"], add=list(capabilities)),
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": common_mounts + mounts,
        }

    def _build_env(self, variables: Mapping[str, str], secrets: Iterable[str]) -> list[Json]:
        return [
            *({"name": name, "value": _escape_variables(value)} for name, value in variables.items()),
            *(_make_secret_variable(name, self.cluster.secret or self.name, name) for name in secrets),
        ]

    def _build_volumes(self) -> list[Json]:
        shm = {"medium": "Memory"}
        # With devices, `serve` shares the host's /dev/shm, so the package's `shm_size` does not apply.
        if not self.workload.profile.chips:
            shm_bytes = self.workload.manifest.extensions.shm_bytes or DEFAULT_SHM_BYTES
            shm["sizeLimit"] = f"{shm_bytes >> 20}Mi"
        claim_name = self.cluster.volume_claim or _get_name(self.volume_claim)
        volumes: list[Json] = []
        if self.has_helper:
            volumes.append({"name": "files", "configMap": {"name": _get_name(self.config_map)}})
        volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": claim_name}})
        volumes.append({"name": "hf", "emptyDir": {}})
        volumes.append({"name": "shm", "emptyDir": shm})
        if self.requirements.hugepages:
            volumes.append(
                {"name": "hugepages", "emptyDir": {"medium": f"HugePages-{self.requirements.hugepages.size}"}}
            )
        return volumes


def _get_name(resource: Json) -> str:
    return str(resource["metadata"]["name"])


def _make_secret_variable(variable: str, secret: str, key: str, *, optional: bool = False) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": drop_empty_fields(name=secret, key=key, optional=optional)}}


def _escape_variables(text: str) -> str:
    """Return `text` with `$` escaped wherever the kubelet would change it.

    The kubelet substitutes `$(NAME)`, turns `$$` into `$`, and corrupts a non-ASCII character after a `$`.
    No other `$` is escaped, because Podman also reads these files and does not remove the escapes.
    """
    return re.sub(r"\$(?=[$(]|[^\x00-\x7f])", "$$", text)
