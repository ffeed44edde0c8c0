//! What `prepare` and `pull` do when --allow-miss meets a miss.

use std::path::Path;

use super::invocation::Invocation;
use crate::error::Result;
use crate::ops::deliver::{self, DeliveryOptions};
use crate::text::escaped;

pub async fn leave_empty(
    invocation: &Invocation,
    dest: &Path,
    options: &DeliveryOptions,
) -> Result<()> {
    let Invocation { op, output, .. } = invocation;
    let directory = deliver::leave_empty(op, dest, options).await?;
    output.set("miss", &true);
    output.set("directory", &directory.to_string_lossy());
    output.sum_up(format!(
        "miss: the store has no such build; {} is empty",
        escaped(directory.display())
    ));
    Ok(())
}
