"""RMM keeps its default resource, whose `cudaMalloc` the hooks know by its caller, and pool.

To set a resource of ours would break programs. It would have to start CUDA at import, its frees
would no longer wait for the GPU, and cudf.pandas would take it for the user's choice.
"""

from typing import Any

from ebbtide import _native
from ebbtide._adapters.base import Adapter
from ebbtide._library import Settings


class RmmAdapter(Adapter):
    title = "RMM"
    versions = ((26, 6), None)

    def attach(self, settings: Settings) -> str | None:
        resources = map(self.module.mr.get_per_device_resource, _native.cards_with_a_context())
        if all(map(self._is_the_default, resources)):
            return None
        return "it keeps the resource that you set"

    def _is_the_default(self, resource: Any) -> bool:
        # Those for statistics, logs and cuDF's spilling only pass each request on.
        while type(resource).__name__.endswith("Adaptor"):
            resource = resource.get_upstream()
        return isinstance(resource, self.module.mr.CudaMemoryResource)
