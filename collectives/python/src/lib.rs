//! Thin bindings. The package's Python files give them names, types and documentation.

mod arguments;
mod batch;
mod client;
mod clique;
mod errors;
mod keyed;
mod slot;
mod tensor;

use std::path::PathBuf;

use pyo3::prelude::*;
use tightknit_collectives::Nccl;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::batch::{Batch, Source};
    #[pymodule_export]
    use super::client::Client;
    #[pymodule_export]
    use super::clique::Clique;
    #[pymodule_export]
    use super::keyed::{Commands, Context};
    #[pymodule_export]
    use super::set_package_folders;
}

/// Says where this interpreter finds packages, so that NCCL is loaded from a wheel among them.
#[pyfunction]
fn set_package_folders(folders: Vec<PathBuf>) {
    Nccl::set_python_folders(folders);
}
