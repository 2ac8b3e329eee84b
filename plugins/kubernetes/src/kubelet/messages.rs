//! The fields that we use of the kubelet's device plugin API (v1beta1) and PodResources API (v1).
//! They are declared here so that building needs no protoc.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(string, tag = "2")]
    pub endpoint: String,
    #[prost(string, tag = "3")]
    pub resource_name: String,
    #[prost(message, tag = "4")]
    pub options: Option<Options>,
}

#[derive(Clone, Message)]
pub struct Options {
    #[prost(bool, tag = "2")]
    pub get_preferred_allocation_available: bool,
}

/// Any message that is one list of messages.
#[derive(Clone, Message)]
pub struct List<T: Message + Default + std::fmt::Debug> {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<T>,
}

#[derive(Clone, Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub health: String,
    #[prost(message, tag = "3")]
    pub topology: Option<List<NumaNode>>,
}

#[derive(Clone, Message)]
pub struct NumaNode {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Clone, Message)]
pub struct Choice {
    #[prost(string, repeated, tag = "1")]
    pub available: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub must_include: Vec<String>,
    #[prost(int32, tag = "3")]
    pub size: i32,
}

#[derive(Clone, Message)]
pub struct Ids {
    #[prost(string, repeated, tag = "1")]
    pub ids: Vec<String>,
}

#[derive(Clone, Message)]
pub struct ContainerSetup {
    #[prost(btree_map = "string, string", tag = "1")]
    pub envs: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "3")]
    pub devices: Vec<DeviceNode>,
    #[prost(message, repeated, tag = "5")]
    pub cdi_devices: Vec<CdiDevice>,
}

#[derive(Clone, Message)]
pub struct DeviceNode {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

#[derive(Clone, Message)]
pub struct CdiDevice {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, Message)]
pub struct PodResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub containers: Vec<ContainerResources>,
}

#[derive(Clone, Message)]
pub struct ContainerResources {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub devices: Vec<ResourceDevices>,
}

#[derive(Clone, Message)]
pub struct ResourceDevices {
    #[prost(string, tag = "1")]
    pub resource_name: String,
    #[prost(string, repeated, tag = "2")]
    pub ids: Vec<String>,
}
