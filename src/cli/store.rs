//! From flags and the environment to a store's configuration.

use std::path::PathBuf;

use clap::Args;

use super::values::{text_variable, variable};
use crate::backend::{Location, StoreConfig};
use crate::error::{Error, Result, Setting};
use crate::store::StoreHandle;

#[derive(Args)]
pub struct StoreArgs {
    /// A folder, file://… or s3://bucket/prefix [env: ONGGI_STORE]
    // Parsed later, so that an error never repeats a secret in it.
    #[arg(long, global = true, display_order = 0)]
    store: Option<String>,
    /// Use a public bucket without credentials
    #[arg(long, global = true, display_order = 4)]
    no_sign_request: bool,
}

impl StoreArgs {
    /// The store that the flag or the environment names, if either does.
    fn named(&self) -> Result<Option<Location>> {
        let text = match &self.store {
            Some(text) => Some(text.clone()),
            None => text_variable("ONGGI_STORE")?,
        };
        text.map(|text| text.parse()).transpose()
    }

    /// Where the store is, if it is a folder.
    pub fn folder(&self) -> Result<Option<PathBuf>> {
        Ok(match self.named()? {
            Some(Location::Folder(folder)) => Some(folder),
            Some(_) => None,
            None => default_folder(),
        })
    }

    pub fn handle(&self) -> Result<StoreHandle> {
        let (named, anonymous) = (self.named()?, self.no_sign_request);
        Ok(StoreHandle::lazy(move || {
            let location = named.clone().map_or_else(default_store, Ok)?;
            Ok(StoreConfig { anonymous, ..StoreConfig::new(location) })
        }))
    }
}

/// A store that a command names besides its own, such as the target of `copy`. --no-sign-request
/// does not apply to it: nobody writes to a bucket without credentials.
pub fn other_store(location: Location) -> StoreHandle {
    StoreHandle::new(StoreConfig::new(location))
}

fn default_folder() -> Option<PathBuf> {
    let data_home = variable("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data_home =
        data_home.or_else(|| Some(PathBuf::from(variable("HOME")?).join(".local/share")));
    Some(data_home?.join("onggi/store"))
}

fn default_store() -> Result<Location> {
    let store = default_folder().map(Location::Folder).ok_or_else(|| {
        Error::invalid("no store is named, and there is no home folder for the default one")
            .adjust(Setting::Store, "pass --store or set ONGGI_STORE")
    })?;
    tracing::info!("using the default store {store}; pass --store or set ONGGI_STORE for another");
    Ok(store)
}
