//! Buffers as the arguments of a launch, whose builder does not say which stream it is for.

use cudarc::driver::{LaunchArgs, PushKernelArg};

use super::builder::stream_of;
use super::refusal::report;
use super::span::ElementSpan;
use crate::backing::BackingError;
use crate::host::Access;

/// A buffer or a view as the argument of a launch on one stream, from
/// [`read_on`](crate::TypedBuffer::read_on) or [`write_on`](crate::TypedBuffer::write_on).
#[derive(Debug)]
pub struct KernelArg<'a>(pub(super) &'a u64);

impl<'a> KernelArg<'a> {
    /// For a launch on the buffer's own stream. After a failure cudarc refuses the launch.
    pub(super) fn at_home<T>(
        builder: &LaunchArgs<'_>,
        span: ElementSpan<'_, T>,
        address: &'a u64,
        access: Access,
    ) -> Self {
        let home = span.memory.home_queue();
        let outcome = if stream_of(builder).is_none_or(|handle| home.may_be(handle)) {
            span.memory.use_at_home(span.usage(access))
        } else {
            let problem = "the launch is on another stream; pass `read_on` or `write_on` to it";
            Err(BackingError::Failed(problem.into()).into())
        };
        match outcome {
            Ok(()) => Self(address),
            Err(error) => {
                report(home.stream(), &error);
                Self(&0)
            }
        }
    }
}

// SAFETY: a kernel takes a pointer as its 64-bit address, which outlives the builder.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArg<'b>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, arg: KernelArg<'b>) -> &mut Self {
        self.arg(arg.0)
    }
}
