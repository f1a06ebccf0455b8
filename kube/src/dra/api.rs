//! The fields of plugin registration and of DRA's health service that the bridge uses. The health
//! messages are the same in `v1` and `v1alpha1`.

use prost::Message;

pub const HEALTHY: i32 = 1;
pub const UNHEALTHY: i32 = 2;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct HealthResponse {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<DeviceHealth>,
}

#[derive(Message)]
pub struct DeviceHealth {
    #[prost(message, optional, tag = "1")]
    pub device: Option<DeviceIdentifier>,
    #[prost(int32, tag = "2")]
    pub health: i32,
    #[prost(int64, tag = "4")]
    pub timeout_seconds: i64,
    #[prost(string, tag = "5")]
    pub message: String,
}

#[derive(Message)]
pub struct DeviceIdentifier {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub name: String,
}
