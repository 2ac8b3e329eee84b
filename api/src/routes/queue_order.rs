//! Lists the waiting allocations in the order in which they are served.

use std::collections::VecDeque;

use tightknit_client::AllocationPage;
use tightknit_scheduler::cluster::{AllocationId, State};

use super::allocation_list::MAX_PAGE_CONTAINERS;
use super::app::App;
use super::page::PageBounds;
use crate::convert;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::{Portion, Progress};

/// One page. A cursor is the number of allocations that are ahead of the page.
pub(super) async fn page(
    app: &App,
    cursor: Option<&str>,
    limit: Option<usize>,
) -> Result<AllocationPage, Problem> {
    let bounds = PageBounds::new(cursor, limit, |text| text.parse().ok())?;
    let ahead: usize = bounds.first.unwrap_or(0);
    let limit = bounds.limit;
    let choose = move |ledger: &mut Ledger| {
        // One more than the limit tells whether there is a next page.
        let waiting = ledger.cluster.waiting_in_order(ahead, limit + 1);
        Ok(waiting.iter().map(|allocation| allocation.id.clone()).collect())
    };
    let ids = app.writer.call(choose).await?;
    let builder = PageBuilder { ids, ahead, room: limit, pods: 0, page: AllocationPage::default() };
    Ok(app.writer.scan(builder, PageBuilder::read_portion).await?.page)
}

/// A page while its items are being explained, which takes too long for one call of the writer.
struct PageBuilder {
    /// The allocations that are still to be read.
    ids: VecDeque<AllocationId>,
    /// How many allocations are ahead of those.
    ahead: usize,
    /// How many more items the page may have.
    room: usize,
    pods: usize,
    page: AllocationPage,
}

impl PageBuilder {
    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        while let Some(id) = self.ids.front() {
            if self.room == 0 || self.pods >= MAX_PAGE_CONTAINERS {
                self.page.next = Some(self.ahead.to_string());
                break;
            }
            if portion.is_over() {
                return Progress::Unfinished;
            }
            let allocation = ledger.cluster.allocation(id);
            if let Some(waiting) = allocation.filter(|found| found.state == State::Queued) {
                let view = convert::allocation::to_wire(&ledger.cluster, waiting, None, ledger.now);
                self.pods += view.pods.len();
                self.page.items.push(ledger.with_command(waiting, view));
            }
            self.ids.pop_front();
            self.ahead += 1;
            self.room -= 1;
        }
        Progress::Finished
    }
}
