//! The methods and cudarc's traits, written once for a typed buffer and both its views.
//!
//! Each type has `span`, and `address_field` for a launch to point at.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use super::span::ElementSpan;
use super::{KernelArg, TypedBuffer, View, ViewMut};
use crate::backing::cuda::Cuda;
use crate::error::Result;
use crate::host::Access;
use crate::pool::Stream;

/// What a shared borrow allows. Views of `$type` live for `$views`.
macro_rules! shared_methods {
    ($type:ty, $views:lifetime $(, $life:lifetime)?) => {
        impl<$($life,)? T> $type {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.span().len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device address of the first element. It orders nothing: to queue work by
            /// address, use [`DevicePtr`] or [`DevicePtrMut`].
            pub fn address(&self) -> u64 {
                *self.address_field()
            }

            /// A view of some of the elements, or with `..` of all.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<$views, T>> {
                self.span().slice(range).map(View)
            }

            /// Views of the first `middle` elements, and of the rest.
            pub fn split_at(&self, middle: usize) -> Result<(View<$views, T>, View<$views, T>)> {
                self.span().split_at(middle).map(|(front, back)| (View(front), View(back)))
            }

            /// A copy of the elements, by the buffer's own stream. It blocks until the earlier
            /// writes on any stream are done, and cannot be part of a graph capture.
            pub fn to_vec(&self) -> Result<Vec<T>>
            where
                T: DeviceRepr + Copy,
            {
                self.span().to_vec()
            }

            /// The argument for a kernel on `stream` that only reads the elements. It puts
            /// `stream` behind the earlier writes, and later writes and reuse behind `stream`.
            #[inline]
            pub fn read_on(&self, stream: &Stream<Cuda>) -> Result<KernelArg<'_>> {
                let span = self.span();
                span.memory.use_on(span.usage(Access::Read), stream)?;
                Ok(KernelArg(self.address_field()))
            }

            /// Calls `borrower` with the elements as a [`CudaSlice`] of the buffer's own
            /// stream, for code that takes no other type. cudarc never frees it, even after a
            /// panic, and `clone` makes a copy in cudarc's own memory.
            ///
            /// Its use on other streams is ordered as for any `CudaSlice`: by cudarc's event
            /// tracking, if that is on.
            pub fn lend<R>(&self, borrower: impl FnOnce(&CudaSlice<T>) -> R) -> Result<R> {
                // SAFETY: a shared reference can neither move the slice nor write to it.
                unsafe { self.span().lend(Access::Read, |slice| borrower(slice)) }
            }
        }

        impl<$($life,)? T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.span().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.span().memory.home_queue().stream()
            }
        }

        impl<$($life,)? T> DevicePtr<T> for $type {
            #[inline]
            fn device_ptr<'g>(&'g self, stream: &'g CudaStream) -> (u64, SyncOnDrop<'g>) {
                // SAFETY: the guard borrows `self`.
                unsafe { self.span().device_ptr(Access::Read, stream) }
            }
        }

        /// For a launch on the buffer's own stream. On any other, use `read_on`.
        // SAFETY: it pushes a `KernelArg`.
        unsafe impl<'l, 'r: 'l, $($life,)? T> PushKernelArg<&'r $type> for LaunchArgs<'l> {
            #[inline]
            fn arg(&mut self, arg: &'r $type) -> &mut Self {
                let (span, address) = (arg.span(), arg.address_field());
                self.arg(KernelArg::at_home(self, span, address, Access::Read))
            }
        }

        impl<$($life,)? T> fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let element = std::any::type_name::<T>();
                write!(f, "[{element}; {}] at {:#x}", self.len(), self.address())
            }
        }
    };
}

/// What a mutable borrow allows besides.
macro_rules! mutable_methods {
    ($type:ty $(, $life:lifetime)?) => {
        impl<$($life,)? T> $type {
            /// A mutable view of some of the elements, or with `..` of all.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
                self.span().slice(range).map(ViewMut::new)
            }

            /// Mutable views of the first `middle` elements, and of the rest. Their uses on
            /// different streams are ordered as if each were of the whole buffer.
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
                let whole = ElementSpan { is_split: true, ..self.span() };
                let (front, back) = whole.split_at(middle)?;
                Ok((ViewMut::new(front), ViewMut::new(back)))
            }

            /// Like [`read_on`](Self::read_on), for a kernel that may write. It comes after all
            /// earlier uses, and before all later ones.
            #[inline]
            pub fn write_on(&mut self, stream: &Stream<Cuda>) -> Result<KernelArg<'_>> {
                let span = self.span();
                span.memory.use_on(span.usage(Access::Write), stream)?;
                Ok(KernelArg(self.address_field()))
            }

            /// Like [`lend`](Self::lend), for code that writes.
            ///
            /// # Safety
            ///
            /// `borrower` does not assign to the slice, swap it or otherwise move it out. Safe
            /// code can, and cudarc would then free memory that is the pool's.
            pub unsafe fn lend_mut<R>(
                &mut self,
                borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
            ) -> Result<R> {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.span().lend(Access::Write, borrower) }
            }
        }

        impl<$($life,)? T> DevicePtrMut<T> for $type {
            #[inline]
            fn device_ptr_mut<'g>(&'g mut self, stream: &'g CudaStream) -> (u64, SyncOnDrop<'g>) {
                // SAFETY: the guard borrows `self` mutably.
                unsafe { self.span().device_ptr(Access::Write, stream) }
            }
        }

        /// For a launch on the buffer's own stream. On any other, use `write_on`.
        // SAFETY: it pushes a `KernelArg`.
        unsafe impl<'l, 'r: 'l, $($life,)? T> PushKernelArg<&'r mut $type> for LaunchArgs<'l> {
            #[inline]
            fn arg(&mut self, arg: &'r mut $type) -> &mut Self {
                let (span, address) = (arg.span(), arg.address_field());
                self.arg(KernelArg::at_home(self, span, address, Access::Write))
            }
        }
    };
}

shared_methods!(TypedBuffer<T>, '_);
shared_methods!(View<'a, T>, 'a, 'a);
shared_methods!(ViewMut<'a, T>, '_, 'a);
mutable_methods!(TypedBuffer<T>);
mutable_methods!(ViewMut<'a, T>, 'a);
