//! Borrowed parts of a typed buffer.

use std::marker::PhantomData;

use super::methods::{mutable_methods, shared_methods};
use super::span::ElementSpan;

/// Some elements of a [`TypedBuffer`](crate::TypedBuffer), to read. It works where that does.
#[derive_where::derive_where(Clone, Copy)]
pub struct View<'a, T>(pub(super) ElementSpan<'a, T>);

/// Some elements of a [`TypedBuffer`](crate::TypedBuffer), to read and write. It works where that
/// does.
pub struct ViewMut<'a, T>(ElementSpan<'a, T>, PhantomData<&'a mut T>);

impl<'a, T> View<'a, T> {
    #[inline]
    fn span(&self) -> ElementSpan<'a, T> {
        self.0
    }

    #[inline]
    fn address_field(&self) -> &u64 {
        &self.0.address
    }
}

impl<'a, T> ViewMut<'a, T> {
    pub(super) fn new(span: ElementSpan<'a, T>) -> Self {
        Self(span, PhantomData)
    }

    #[inline]
    fn span(&self) -> ElementSpan<'_, T> {
        self.0
    }

    #[inline]
    fn address_field(&self) -> &u64 {
        &self.0.address
    }
}

shared_methods!(View<'a, T>, 'a, 'a);
shared_methods!(ViewMut<'a, T>, '_, 'a);
mutable_methods!(ViewMut<'a, T>, 'a);
