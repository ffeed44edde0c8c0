//! The flags that name the node's cache and bound it.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::values::{self, text_variable, variable};
use crate::error::{Error, Result};
use crate::node::cache::{Cache, CacheLimits, MinFree};
use crate::runtime::Runtime;

#[derive(Args)]
pub struct CacheArgs {
    /// The node's cache folder [env: ONGGI_CACHE]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Keep the cache within this size, such as 200GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    cache_max: Option<u64>,
    /// Evict to keep this much of the cache's disk free, in bytes and in inodes, such as 20% or 50GiB [env: ONGGI_CACHE_MIN_FREE]
    #[arg(long, value_name = "SIZE|PERCENT")]
    cache_min_free: Option<MinFree>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nothing is created or written.
    ReadOnly,
    Full,
}

impl CacheArgs {
    pub fn dir(&self) -> Option<PathBuf> {
        self.cache.clone().or_else(|| variable("ONGGI_CACHE").map(PathBuf::from))
    }

    pub fn require(&self) -> Result<PathBuf> {
        self.dir().ok_or_else(|| {
            Error::invalid("no cache is named").hint("pass --cache DIR or set ONGGI_CACHE")
        })
    }

    /// As the flags give them. Only a cache that is filled also heeds the environment.
    pub fn limits(&self) -> CacheLimits {
        CacheLimits { max: self.cache_max, min_free: self.cache_min_free }
    }

    pub fn open(&self, runtime: &Runtime, access: Access) -> Result<Arc<Cache>> {
        match access {
            Access::ReadOnly => Ok(Cache::peek(runtime, &self.require()?)),
            Access::Full => {
                let min_free =
                    self.cache_min_free.map_or_else(floor_variable, |it| Ok(Some(it)))?;
                Cache::open_with(
                    runtime,
                    &self.require()?,
                    CacheLimits { min_free, ..self.limits() },
                )
            }
        }
    }

    /// `None` if nothing asks for a cache.
    pub fn open_if_named(&self, runtime: &Runtime, access: Access) -> Result<Option<Arc<Cache>>> {
        let is_named = self.dir().is_some() || self.limits() != CacheLimits::default();
        is_named.then(|| self.open(runtime, access)).transpose()
    }
}

fn floor_variable() -> Result<Option<MinFree>> {
    let refused = |hint| Error::invalid("ONGGI_CACHE_MIN_FREE cannot be read").hint(hint);
    text_variable("ONGGI_CACHE_MIN_FREE")?.map(|text| text.parse().map_err(refused)).transpose()
}
