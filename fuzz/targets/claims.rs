//! The parameters and quantities of a DRA claim's allocation.
#![no_main]
#![allow(dead_code, unused_imports, reason = "the bridge has no library, so its modules are compiled here")]

#[path = "../../kube/src/error.rs"]
mod error;
#[path = "../../kube/src/dra/driver/parameters.rs"]
mod parameters;
#[path = "../../kube/src/dra/driver/quantity.rs"]
mod quantity;

use cgpin_fuzz::mutate_json;
use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, DeviceAllocationResult};
use parameters::{Parameter, chosen};

const NAME: &str = "dra.cgpin.io";

mutate_json!("claims/allocation");

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(allocation) = serde_json::from_slice::<DeviceAllocationResult>(input) else { return };
    for share in allocation.results.iter().flatten() {
        check_parameters(allocation.config.as_deref().unwrap_or_default(), &share.request);
        for number in share.consumed_capacity.iter().flatten().filter_map(|(_, text)| quantity::parse(text)) {
            assert_eq!(quantity::parse(&quantity::canonical(number)), Some(number));
        }
    }
});

/// A claim changes only what a class allows.
fn check_parameters(all: &[DeviceAllocationConfiguration], request: &str) {
    let Ok(with_claim) = chosen(all, request) else { return };
    let of_class: Vec<_> = all.iter().filter(|each| each.source == "FromClass").cloned().collect();
    let allowed: Vec<Parameter> = (of_class.iter().filter_map(|each| each.opaque.as_ref()))
        .filter_map(|opaque| serde_json::from_value::<Vec<_>>(opaque.parameters.0["allow"].clone()).ok())
        .flatten()
        .collect();
    for changed in with_claim.symmetric_difference(&chosen(&of_class, request).unwrap()) {
        assert!(allowed.contains(changed), "{changed:?}");
    }
}
