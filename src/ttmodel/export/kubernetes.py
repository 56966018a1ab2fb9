"""Exports one package as Kubernetes objects."""

from ttmodel.export.formats.kubernetes import render_objects
from ttmodel.export.inputs import add_secret_placeholders
from ttmodel.export.pod_image import PodImageResolver, parse_image_reference
from ttmodel.servers.specs import check_spec
lazy from ttmodel.events import Reporter
lazy from ttmodel.export.formats.cluster import ClusterOptions
lazy from ttmodel.export.pod_planner import PodPlanner
lazy from ttmodel.launch.spec import ServerSpec
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.settings import Settings


class KubernetesExporter:
    """Renders the Deployment of a package and its other objects. It installs nothing."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        image_resolver: PodImageResolver,
        planner: PodPlanner,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._image_resolver = image_resolver
        self._planner = planner
        self._settings = settings
        self._reporter = reporter

    def export(self, target: Target | None, spec: ServerSpec, cluster: ClusterOptions, image: str | None) -> str:
        """Return the YAML that serves `target`. `image` names a copy of its image that the cluster can pull."""
        spec = add_secret_placeholders(spec)
        check_spec(spec, self._settings)
        cluster.validate()
        image_reference = None if image is None else parse_image_reference(image)
        package = self._resolver.resolve(target)
        with self._reporter.scope(package.version.id):
            self._planner.check(package.version.manifest, spec)
            package = self._resolver.resolve_launch_metadata(package)
            if image_reference:
                pod_image = self._image_resolver.resolve_reference(package.version, image_reference)
            else:
                target_text = target.text if target else package.version.id
                pod_image = self._image_resolver.require_package_image(package, target_text)
            return render_objects(*self._planner.plan(package, spec, cluster, pod_image))
