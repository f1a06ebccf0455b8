//! The devices that a member holds.

use std::ffi::{CString, c_char};
use std::ptr;

use super::boundary::{Json, c_pointer, c_string};
use super::idset::cgpin_idset;
use super::words::{Numbered, cgpin_device_health};
use crate::model::DeviceGrant;

/// A device that a member holds. Giving the member access to it is up to the caller.
///
/// Ownership: borrowed from a cgpin_member_grant. Threads: any. Fork: plain memory.
pub struct cgpin_device_grant {
    value: DeviceGrant,
    resource: CString,
    id: CString,
    nodes: cgpin_idset,
    json: Json,
}

impl From<&DeviceGrant> for cgpin_device_grant {
    fn from(device: &DeviceGrant) -> Self {
        cgpin_device_grant {
            resource: c_string(&*device.resource),
            id: c_string(&*device.id),
            nodes: (&device.nodes).into(),
            json: Json::default(),
            value: device.clone(),
        }
    }
}

/// The resource that was claimed, such as "example.org/nic".
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_device_grant_resource(device: Option<&cgpin_device_grant>) -> *const c_char {
    c_pointer(device.map(|device| &device.resource))
}

/// The device's id within its resource, such as a PCI address.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_device_grant_id(device: Option<&cgpin_device_grant>) -> *const c_char {
    c_pointer(device.map(|device| &device.id))
}

/// Its NUMA nodes. Empty if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_device_grant_nodes(device: Option<&cgpin_device_grant>) -> Option<&cgpin_idset> {
    Some(&device?.nodes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_device_grant_health(device: Option<&cgpin_device_grant>) -> cgpin_device_health {
    device.map_or(0, |device| device.value.health.number())
}

/// All of it, with the device nodes, mounts and environment to expose, as Varlink's type DeviceGrant.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_device_grant_json(device: Option<&cgpin_device_grant>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.json.of(&device.value))
}
