"""The composition root: the only package that constructs services and passes each its collaborators.

Each module adds one layer's services to those of the layer below. Every service is created on first use, so a command
imports only the code that it runs.
"""

from ttmodel.services.publishing import PublishingServices


class Services(PublishingServices):
    """All services of one `Client`. No service receives this object."""
