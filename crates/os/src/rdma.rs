//! Whether a network card may have registered GPU memory with no call of the CUDA driver.

use std::path::Path;

use crate::maps::{Mapping, mappings};

/// With one of these loaded, `ibv_reg_mr` takes a GPU address, and the kernel does the rest.
const PEER_MEMORY_MODULES: [&str; 2] = ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"];

/// Whether the kernel can register GPU memory, and this process has an RDMA device open.
pub fn may_register_gpu_memory() -> bool {
    (PEER_MEMORY_MODULES.iter()).any(|module| Path::new(module).exists())
        && mappings().map_or(true, |all| has_rdma_device(&all))
}

/// Opening a device maps its doorbell page.
fn has_rdma_device(mappings: &[Mapping]) -> bool {
    (mappings.iter()).any(|it| it.name.starts_with("/dev/infiniband/uverbs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_device_counts_and_its_library_alone_does_not() {
        let mapped = |name: &str| Mapping {
            range: 0x1000..0x2000,
            accessible: true,
            protection: libc::PROT_WRITE,
            name: name.into(),
        };
        let library = mapped("/usr/lib/libibverbs.so.1");
        assert!(!has_rdma_device(std::slice::from_ref(&library)));
        assert!(has_rdma_device(&[
            library,
            mapped("/dev/infiniband/uverbs3")
        ]));
    }
}
