//! Creates pages that other processes and network cards can reach, as they can reach `cuMemAlloc`'s
//! memory, or else the best that the driver will give.

use std::sync::Arc;

use ebbtide_cuda::{Error, Page, PageFeatures, Reservation};
use ebbtide_pool::{GRANULE, Location};

use crate::device::Device;

/// Where new pages of one location come from.
pub(super) struct PageSource {
    device: Arc<Device>,
    location: Location,
    pub features: PageFeatures,
}

impl PageSource {
    pub fn new(device: Arc<Device>, location: Location) -> Self {
        let mut features = device.page_features();
        features.rdma &= location == Location::Card;
        Self {
            device,
            location,
            features,
        }
    }

    pub fn create(&self, bytes: u64) -> Result<Page, Error> {
        self.create_with(bytes, self.features)
    }

    fn create_with(&self, bytes: u64, features: PageFeatures) -> Result<Page, Error> {
        let (driver, device) = (self.device.driver(), self.device.handle());
        match self.location {
            Location::Card => Page::new(driver, device, bytes, features),
            Location::Host => Page::on_host(driver, device, bytes, features),
        }
    }

    /// After a failure to grow, gives up the features that cause it, and says whether there were any.
    /// A card can claim one that it lacks: under WSL, some fail `cuMemSetAccess` on an RDMA page.
    pub fn drop_failing_features(&mut self) -> bool {
        let all = self.features;
        let candidates = [
            all,
            PageFeatures { rdma: false, ..all },
            PageFeatures {
                exportable: false,
                ..all
            },
            PageFeatures::NONE,
        ];
        for features in candidates {
            match self.try_out(features) {
                Err(error) if !error.is_out_of_memory() => {}
                // A lack of memory is no fault of these features, and the others have failed without it.
                _ => {
                    self.features = features;
                    break;
                }
            }
        }
        self.features != all
    }

    fn try_out(&self, features: PageFeatures) -> Result<(), Error> {
        let range = Reservation::new(self.device.driver(), GRANULE)?;
        range.map(0, &self.create_with(GRANULE, features)?)?;
        let allowed = range.allow(0, GRANULE, &[self.device.handle()]);
        range.unmap(0, GRANULE).and(allowed)
    }
}
