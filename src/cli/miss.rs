//! What `prepare` and `pull` do when --allow-miss meets a miss.

use std::path::Path;

use super::invocation::Invocation;
use crate::error::Result;
use crate::ops::deliver::DeliveryOptions;
use crate::text::escaped;

pub async fn leave_empty(
    invocation: &Invocation,
    dest: &Path,
    options: &DeliveryOptions,
) -> Result<()> {
    let Invocation { op, output, .. } = invocation;
    crate::node::destination::precheck(dest)?;
    let (directory, _) = (crate::node::destination::absolute(dest)?, (op, options));
    crate::error::IoContext::at(std::fs::create_dir_all(&directory), "create", &directory)?;
    output.set("miss", &true);
    output.set("directory", &directory.to_string_lossy());
    output.sum_up(format!(
        "miss: the store has no such build; {} is empty",
        escaped(directory.display())
    ));
    Ok(())
}
