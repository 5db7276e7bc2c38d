//! How a heap's pending memory becomes free for anyone.

use std::cmp::Reverse;
use std::sync::Arc;

use ebbtide_cuda::{Allocation, Context, Event, Stream};
use ebbtide_os::process;
use ebbtide_pool::{ArenaId, Epoch, Pool, Request};

use super::{Arena, Heap, State};
use crate::contexts::{Deadline, Guard, StreamKey};
use crate::error::Error;
use crate::request::Ordering;

impl Heap {
    /// A lazy fence lands behind whatever the stream was given since the free. A stream that is short
    /// and takes the memory over would then wait for that work too, which may be waiting for it.
    #[cold]
    pub(super) fn fence_early(&self, key: StreamKey) {
        let arena = self.state.lock().arenas.get(key);
        if let (Some(arena), Some(guard)) = (arena, self.contexts.fence_guard()) {
            arena.fence_now(self, &guard);
        }
    }

    /// Starts a context fence if this stream-affine request comes after a switch of streams.
    pub fn fence_at_a_switch(&self, request: Request) {
        let is_due = {
            let State { pool, switches, .. } = &mut *self.state.lock();
            switches.take_fence(pool, request)
        };
        // Without hooks a context fence could invalidate a capture.
        if is_due
            && self.contexts.are_hooked()
            && let Some(guard) = self.contexts.fence_guard()
            && self.poll_fence(&guard).is_ok()
        {
            let mut fences = self.context_fences.lock();
            if fences.has_room() {
                let epoch = self.with_pool(Pool::close_all_epochs);
                let _ = fences.start(self.driver(), epoch, self.contexts.all());
            }
        }
    }

    /// The arenas that have something pending, other than `own`.
    fn pending_arenas(&self, own: Option<ArenaId>) -> Vec<Arc<Arena>> {
        let state = self.state.lock();
        let pending =
            |arena: &&Arc<Arena>| Some(arena.id) != own && state.pool.has_pending(arena.id);
        state.arenas.all().filter(pending).cloned().collect()
    }

    /// The same, with the fullest first.
    pub fn fullest_arenas(&self, own: ArenaId) -> Vec<Arc<Arena>> {
        let mut arenas = self.pending_arenas(Some(own));
        arenas
            .sort_by_cached_key(|it| Reverse(self.with_pool(|pool| pool.pending_bytes_on(it.id))));
        arenas
    }

    /// Places a request in what other streams have finished with. It does not wait for their work.
    pub fn reuse_finished(&self, request: Request) -> Option<u64> {
        let guard = self.contexts.fence_guard()?;
        let place = || self.with_pool(|pool| pool.allocate(request));
        let arenas = self.pending_arenas(request.arena);
        let mut settled = arenas.iter().filter(|arena| arena.settle(self, &guard));
        let offset = settled.find_map(|_| place()).or_else(|| {
            // Without hooks a context fence could invalidate a capture, but so would the `cuMemFree`
            // that the caller of a synchronous request would otherwise make.
            let allowed = self.contexts.are_hooked() || request.arena.is_none();
            let needed = arenas.iter().any(|arena| !arena.has_event())
                || self.with_pool(|pool| pool.has_pending(self.deferred));
            let mut is_over = (allowed && needed).then(|| self.advance_fence(&guard).ok())??;
            let pending = |it: &Arc<Arena>| self.with_pool(|pool| pool.pending_bytes_on(it.id));
            let affine = arenas.iter().filter(|arena| !arena.has_event());
            let could_serve = affine.map(pending).sum::<u64>() >= request.bytes;
            let mut deadline = Deadline::for_an_idle_gpu();
            loop {
                let offset = place();
                if offset.is_some() || is_over || !could_serve || !deadline.pause(&self.contexts) {
                    return offset;
                }
                is_over = self.poll_fence(&guard).ok()?;
            }
        })?;
        self.with_timed_pool(Pool::note_borrow);
        Some(offset)
    }

    /// Frees for anyone what the streams have finished with, and drops arenas that are of no more use.
    pub fn settle(&self) {
        if let Some(guard) = self.contexts.fence_guard() {
            let _relaxed = self.driver().relax();
            for arena in self.pending_arenas(None) {
                arena.settle(self, &guard);
            }
            self.sweep(&guard);
        }
    }

    /// The guard keeps the arenas' contexts alive while their events are destroyed.
    pub fn sweep(&self, _guard: &Guard<'_>) {
        let crowd: Vec<_> = {
            let arenas = &self.state.lock().arenas;
            let all = arenas.all().filter(|_| arenas.is_crowded());
            all.cloned().collect()
        };
        for arena in crowd {
            // Only this query shows that an arena has become dispensable.
            arena.unfinished_free();
        }
        let swept = {
            let state = &mut *self.state.lock();
            state.arenas.sweep(&mut state.pool)
        };
        drop(swept);
    }

    /// Says whether no context fence is under way any more.
    pub fn poll_fence(&self, _guard: &Guard<'_>) -> Result<bool, ebbtide_cuda::Error> {
        let settle = |epoch| self.with_pool(|pool| pool.settle_all(epoch));
        self.context_fences.lock().poll(settle)
    }

    /// Starts a context fence unless one is under way. It never waits. Says whether the GPU was
    /// idle, in which case every free so far is fenced.
    pub fn advance_fence(&self, _guard: &Guard<'_>) -> Result<bool, ebbtide_cuda::Error> {
        let settle = |epoch| self.with_pool(|pool| pool.settle_all(epoch));
        let mut fences = self.context_fences.lock();
        if !fences.poll(settle)? {
            return Ok(false);
        }
        let epoch = self.with_pool(Pool::close_all_epochs);
        fences.start(self.driver(), epoch, self.contexts.all())?;
        fences.poll(settle)
    }

    /// The same for a caller that can wait. Drivers before CUDA 12.5 have no context fence, and must
    /// be synchronised instead.
    pub fn advance_fence_by(&self, deadline: &Deadline) -> Result<bool, Error> {
        let advanced = self.contexts.fence_guard().map(|guard| {
            let is_idle = self.advance_fence(&guard)?;
            if !is_idle && self.contexts.cards().len() > 1 {
                self.advance_home_fence(&guard)?;
            }
            Ok::<_, ebbtide_cuda::Error>(is_idle)
        });
        match advanced {
            Some(Err(error)) if error.is_not_supported() => {
                let epoch = self.with_pool(Pool::close_all_epochs);
                let idle = self.contexts.synchronize(deadline);
                idle.then(|| self.with_pool(|pool| pool.settle_all(epoch)));
                Ok(idle)
            }
            _ => Ok(advanced.transpose()? == Some(true)),
        }
    }

    /// A *home fence* covers this card's contexts alone. It lets any stream have the tensors that were
    /// freed before it, though another card is busy, perhaps with work that waits for the caller. That is
    /// safe because a PyTorch program orders a use on another card before the free, or names it in
    /// `record_stream`. Nothing is unmapped on this evidence.
    fn advance_home_fence(&self, _guard: &Guard<'_>) -> Result<(), ebbtide_cuda::Error> {
        let settle = |epoch| {
            let State { pool, arenas, .. } = &mut *self.state.lock();
            let has_tensors = |id: &_| matches!(arenas.ordering_of(*id), Some(Ordering::Tensor(_)));
            let ids = arenas.all().map(|arena| arena.id).filter(has_tensors);
            ids.for_each(|id| pool.settle(id, epoch));
        };
        let mut fences = self.home_fences.lock();
        if fences.poll(settle)? {
            let epoch = self.with_pool(Pool::close_all_epochs);
            fences.start(self.driver(), epoch, self.contexts.all_on(self.card))?;
            fences.poll(settle)?;
        }
        Ok(())
    }

    /// Whether this card, and not only another, is known to have work left from `epoch`. Ask only while
    /// no context fence for `epoch` has completed.
    pub fn is_busy_at_home(&self, epoch: Epoch) -> bool {
        self.contexts.cards().len() == 1 || self.home_fences.lock().awaits(epoch)
    }

    /// Waits for a context fence that starts after this call, for as long as one is `needed`.
    /// Returns false if time ran out.
    pub fn wait_for_fence(
        &self,
        deadline: &mut Deadline,
        needed: impl Fn(&Pool) -> bool,
    ) -> Result<bool, Error> {
        let _relaxed = self.driver().relax();
        let wanted = self.with_pool(|pool| pool.now());
        while self.with_pool(|pool| pool.fenced() < wanted && needed(pool)) {
            if !self.advance_fence_by(deadline)? && !deadline.pause(&self.contexts) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits for all work in a context, and says whether that was with a fence of ours. It holds no
    /// guard meanwhile: the work may need another thread, which may be about to exclude fences.
    pub fn wait_for(&self, context: Context) -> Result<bool, Error> {
        let driver = self.driver();
        let fence = self.contexts.fence_guard().and_then(|_guard| {
            let event = Event::new(driver, context).ok()?;
            event.record_context(context).is_ok().then_some(event)
        });
        if let Some(fence) = &fence {
            let _relaxed = driver.relax();
            fence.wait()?;
        } else if process::is_running() {
            // In a capture, or on an older driver, a real free waits or fails as the program's would.
            let _entered = driver.enter(context)?;
            match Allocation::new(driver, 1) {
                Err(error) if !error.is_out_of_memory() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(fence.is_some())
    }

    /// The event of the last free on a stream, unless the stream has reached it.
    pub fn unfinished_free(&self, key: StreamKey) -> Option<Arc<Event>> {
        let arena = {
            let arenas = &mut self.state.lock().arenas;
            arenas.route(key).filter(|route| !route.lazy)?;
            arenas.get(key)?
        };
        let _relaxed = self.driver().relax();
        arena.unfinished_free()
    }

    /// A stream is about to be destroyed. Its work goes on, and its handle may come back.
    pub fn close_stream(&self, key: StreamKey, may_record: bool) {
        let arena = {
            let arenas = &mut self.state.lock().arenas;
            arenas.close(key.affine());
            arenas.close(key.of_tensors());
            arenas.get(key)
        };
        if let Some(arena) = arena {
            arena.stop_being_lazy(self, may_record, || self.state.lock().arenas.close(key));
        }
    }

    /// From now on each free on the context's legacy stream records an event, which is a barrier.
    pub fn make_legacy_frees_barriers(&self, context: Context) {
        let key = StreamKey::of(context, Stream::LEGACY);
        let Some(arena) = self.state.lock().arenas.get(key) else {
            return;
        };
        let guard = self.contexts.fence_guard();
        arena.stop_being_lazy(self, guard.is_some(), || {
            self.state.lock().arenas.refresh_hint(key);
        });
        if !arena.has_event() {
            self.state.lock().arenas.close(key);
        }
    }

    /// The context has ended, and its events with it.
    pub fn forget_context(&self, context: Context) {
        self.context_fences.lock().forget(context);
        self.home_fences.lock().forget(context);
        let arenas = self.state.lock().arenas.close_all_in(context);
        arenas.iter().for_each(|arena| arena.forget_context(self));
    }
}
