//! Devices: what providers report, what the books hold, and what callers see.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::limits::{MAX_DEVICES, MAX_SOCKET_PATH_BYTES, MAX_WAIT_MS};
use super::resources::check_range;
use super::{Error, Name, NodeSet, Printable, Quoted, Result, check_text, is_default, word_enum};

word_enum! {
    /// Only a healthy device is granted.
    DeviceHealth, "device health" {
        Healthy = "healthy",
        Unhealthy = "unhealthy",
        Unknown = "unknown",
    }
}

/// What a runtime needs to give a workload access to a device. cgpin only passes it on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exposure {
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: Vec<DeviceMount>,
    #[serde(skip_serializing_if = "is_default")]
    pub cdi_devices: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub host_path: String,
    pub container_path: String,
    /// Some of `r`, `w` and `m`.
    pub permissions: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceMount {
    pub host_path: String,
    pub container_path: String,
    #[serde(default)]
    pub read_only: bool,
}

impl DeviceNode {
    /// For reading and writing, under the same name.
    pub fn at(path: String) -> DeviceNode {
        DeviceNode { container_path: path.clone(), host_path: path, permissions: "rw".into() }
    }
}

impl Exposure {
    /// Refuses what no environment and no path can hold.
    pub fn validate(&self) -> Result<()> {
        let is_bad = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = self.env.iter().find(is_bad) {
            return Err(Error::invalid(format!(
                "bad variable {}: a name is not empty and has no =, and neither it nor its value has a NUL",
                Quoted(name)
            )));
        }
        let nodes = self.device_nodes.iter().flat_map(|node| [&node.host_path, &node.container_path]);
        let mounts = self.mounts.iter().flat_map(|mount| [&mount.host_path, &mount.container_path]);
        if let Some(path) = nodes.chain(mounts).find(|path| !is_absolute(path)) {
            return Err(Error::invalid(format!("{} is not an absolute path", Quoted(path))));
        }
        match self.device_nodes.iter().find(|node| node.permissions.contains(|c| !"rwm".contains(c))) {
            Some(node) => {
                Err(Error::invalid(format!("bad permissions {}: use r, w and m", Quoted(&node.permissions))))
            }
            None => self.cdi_devices.iter().try_for_each(|name| check_text("the CDI name", name)),
        }
    }
}

fn is_absolute(path: &str) -> bool {
    path.starts_with('/') && !path.contains('\0')
}

/// Replaces all that is known of one resource.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportDevicesRequest {
    pub resource: String,
    pub devices: Vec<DeviceReport>,
    /// Ids, most wanted first. One that is not among `devices` has no effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preferred: Vec<String>,
    /// The socket on which the provider wants to hear of a member before it runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepare: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceReport {
    pub id: String,
    pub health: DeviceHealth,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nodes: Option<NodeSet>,
    /// The health turns unknown if no report comes for this long.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expose: Option<Exposure>,
}

impl DeviceReport {
    fn validate(&self) -> Result<()> {
        let message = self.message.iter().filter(|message| !message.is_empty());
        message.into_iter().try_for_each(|message| check_text("the message", message))?;
        check_range("timeoutMs", self.timeout_ms, 1..=MAX_WAIT_MS)?;
        self.expose.iter().try_for_each(Exposure::validate)
    }
}

impl ReportDevicesRequest {
    pub fn validate(&self) -> Result<()> {
        check_text("the resource name", &self.resource)?;
        if self.devices.len().max(self.preferred.len()) > MAX_DEVICES {
            return Err(Error::limit_exceeded(format!("a resource has at most {MAX_DEVICES} devices")));
        }
        if self.prepare.as_ref().is_some_and(|path| !is_absolute(path) || path.len() > MAX_SOCKET_PATH_BYTES)
        {
            return Err(Error::invalid(format!(
                "prepare must be the absolute path of a socket, of at most {MAX_SOCKET_PATH_BYTES} bytes"
            )));
        }
        let mut ids = HashSet::new();
        for device in &self.devices {
            check_text("the device id", &device.id)?;
            let place = format_args!("device {}", Quoted(&device.id));
            if !ids.insert(&device.id) {
                return Err(Error::invalid(format!("{place} is listed twice; list each once")));
            }
            device.validate().map_err(|error| error.context(place))?;
        }
        Ok(())
    }
}

/// Stands for a provider's connection, and is cut when that closes.
#[derive(Debug, Clone, Default)]
pub struct Lifeline(Arc<AtomicBool>);

impl Lifeline {
    pub fn cut(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_cut(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

/// The pools by resource name.
pub type Inventory = BTreeMap<Arc<str>, Arc<DevicePool>>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DevicePool {
    /// By id.
    pub devices: BTreeMap<Arc<str>, Device>,
    pub prepare: Option<String>,
    /// Why `devices` may not be all that there are.
    pub fault: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    /// Empty if it has none, or none that is known.
    pub nodes: NodeSet,
    pub health: DeviceHealth,
    pub message: Option<String>,
    pub expose: Exposure,
    /// Its place in the provider's preference. The unnamed come last.
    pub rank: usize,
    /// Whether its id is its PCI address, and so names the same device under any resource.
    pub is_function: bool,
}

impl Device {
    pub fn healthy(nodes: NodeSet, expose: Exposure) -> Device {
        let health = DeviceHealth::Healthy;
        Device { nodes, health, message: None, expose, rank: usize::MAX, is_function: false }
    }
}

/// What the books hold of devices for one placement.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldDevices {
    /// By resource and id.
    #[serde(skip_serializing_if = "is_default")]
    pub claimed: Vec<HeldDevice>,
    /// The nodes that `near` stood for. An interface may leave for a container's namespace later.
    #[serde(skip_serializing_if = "is_default")]
    pub near: NodeSet,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldDevice {
    pub resource: Arc<str>,
    pub id: Arc<str>,
    /// As they were when it was granted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nodes: NodeSet,
}

/// A member's device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceGrant {
    pub resource: Arc<str>,
    pub id: Arc<str>,
    pub nodes: NodeSet,
    pub health: DeviceHealth,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    #[serde(default)]
    pub expose: Exposure,
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepare: Option<String>,
}

impl DeviceGrant {
    /// A held device, with what `inventory` says of it now.
    pub fn new(held: &HeldDevice, inventory: &Inventory) -> DeviceGrant {
        let pool = inventory.get(&held.resource);
        let device = pool.and_then(|pool| pool.devices.get(&held.id));
        let absence = || match pool {
            Some(pool) => pool.fault.clone().unwrap_or_else(|| "it is no longer listed".into()),
            None => "no provider has registered the resource".into(),
        };
        DeviceGrant {
            resource: Arc::clone(&held.resource),
            id: Arc::clone(&held.id),
            nodes: held.nodes.clone(),
            health: device.map_or(DeviceHealth::Unknown, |device| device.health),
            message: device.map_or_else(|| Some(absence()), |device| device.message.clone()),
            expose: device.map(|device| device.expose.clone()).unwrap_or_default(),
            prepare: pool.and_then(|pool| pool.prepare.clone()),
        }
    }
}

/// Reads like `example.com/gpu g0 is unhealthy: too hot`.
impl std::fmt::Display for DeviceGrant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} is {}", Printable(&self.resource), Printable(&self.id), self.health)?;
        self.message.iter().try_for_each(|message| write!(f, ": {}", Printable(message)))
    }
}

/// A device of the machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineDevice {
    pub resource: Arc<str>,
    pub id: Arc<str>,
    #[serde(default)]
    pub nodes: NodeSet,
    pub health: DeviceHealth,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// The workload.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_by: Option<Name>,
}

impl From<DeviceGrant> for MachineDevice {
    fn from(DeviceGrant { resource, id, nodes, health, message, .. }: DeviceGrant) -> MachineDevice {
        MachineDevice { resource, id, nodes, health, message, held_by: None }
    }
}

/// Every device that is in `inventory` or is held, by resource and id.
pub fn machine_devices<'a>(
    inventory: &Inventory,
    held: impl IntoIterator<Item = (&'a Name, &'a HeldDevice)>,
) -> Vec<MachineDevice> {
    let mut all = BTreeMap::new();
    for (resource, pool) in inventory {
        for (id, Device { nodes, health, message, .. }) in &pool.devices {
            let (resource, id, nodes, message) =
                (resource.clone(), id.clone(), nodes.clone(), message.clone());
            let key = (resource.clone(), id.clone());
            all.insert(key, MachineDevice { resource, id, nodes, health: *health, message, held_by: None });
        }
    }
    for (holder, device) in held {
        let unlisted = || DeviceGrant::new(device, inventory).into();
        let key = (device.resource.clone(), device.id.clone());
        all.entry(key).or_insert_with(unlisted).held_by = Some(holder.clone());
    }
    all.into_values().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_bad_report_is_refused_by_name() {
        let with = |field: &str, value: Value| {
            let mut device = json!({"id": "g0", "health": "healthy"});
            device[field] = value;
            json!({"resource": "gpu", "devices": [device]})
        };
        let plain = json!({"id": "g0", "health": "healthy"});
        let node = |path, permissions| json!({"deviceNodes": [{"hostPath": path, "containerPath": "/b", "permissions": permissions}]});
        for (report, fault) in [
            (json!({"resource": "", "devices": []}), "the resource name"),
            (json!({"resource": "gpu", "devices": [plain, plain]}), "listed twice"),
            (json!({"resource": "gpu", "devices": vec![&plain; MAX_DEVICES + 1]}), "at most 4096"),
            (json!({"resource": "gpu", "devices": [], "prepare": "socket"}), "absolute path"),
            (with("id", json!("a\nb")), "the device id"),
            (with("message", json!("\u{1b}[2J")), "device \"g0\": the message"),
            (with("timeoutMs", json!(u64::MAX)), "timeoutMs"),
            (with("expose", json!({"env": {"A=B": ""}})), "bad variable"),
            (with("expose", node("dev/a", "rw")), "not an absolute path"),
            (with("expose", node("/dev/a", "rx")), "bad permissions"),
        ] {
            let error =
                serde_json::from_value::<ReportDevicesRequest>(report).unwrap().validate().unwrap_err();
            assert!(error.message().contains(fault), "{error}");
        }
    }
}
