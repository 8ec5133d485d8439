//! Starting through MPI, which carries the unique id and nothing else.

use mpi::traits::{Communicator as MpiCommunicator, Root};

use super::Communicator;
use crate::control::UniqueId;
use crate::device::Device;
use crate::error::{Error, Result, error};

impl Communicator {
    /// A communicator with the ranks of the MPI communicator `world`, in the same order. All of them must
    /// call this. It does not use MPI afterwards, and may outlive it.
    ///
    /// `device` is given the rank's index among those of its host. Needs the cargo feature `mpi`.
    ///
    /// ```no_run
    /// use convoke::{Communicator, Device};
    ///
    /// let universe = mpi::initialize().expect("MPI starts only once");
    /// let communicator = Communicator::from_mpi(&universe.world(), Device::Hip)?;
    /// # Ok::<(), convoke::Error>(())
    /// ```
    pub fn from_mpi(world: &impl MpiCommunicator, device: impl FnOnce(usize) -> Device) -> Result<Self> {
        if world.test_inter() {
            return Err(error!(
                InvalidArgument,
                "an MPI inter-communicator has two groups; merge them first"
            ));
        }
        let id = share_id(world)?;
        Self::join(&id, world.rank() as usize, world.size() as usize, device(local_rank(world)))
    }
}

/// This process's place in its job, if an MPI launcher started it. MPI has been finalised by the time that
/// this returns, so a rank that fails later can leave without waiting for the others.
#[cfg(feature = "programs")]
pub(crate) fn launch() -> Result<Option<crate::control::Launch>> {
    /// Twice what Open MPI takes on a few hosts.
    const MPI_DESCRIPTORS: usize = 32;

    let is_set = |name| std::env::var_os(name).is_some();
    // torchrun's ranks inherit the variables of an mpirun that started torchrun.
    if is_set("TORCHELASTIC_RUN_ID")
        || !["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"].into_iter().any(is_set)
    {
        return Ok(None);
    }
    // Short of descriptors, MPI's own start-up hangs, or aborts with another cause.
    let open = |_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    drop(
        (0..MPI_DESCRIPTORS)
            .map(open)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| Error::system("start MPI", cause))?,
    );
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .ok_or_else(|| error!(InvalidUsage, "MPI has been started already"))?;
    let world = universe.world();
    let (rank, ranks, local_rank) = (world.rank() as usize, world.size() as usize, local_rank(&world));
    Ok(Some(crate::control::Launch { rank, ranks, local_rank, id: share_id(&world)?, launcher: "MPI" }))
}

/// Rank 0's new id, or its reason for having none.
fn share_id(world: &impl MpiCommunicator) -> Result<UniqueId> {
    let mut message = Vec::new();
    if world.rank() == 0 {
        let id = UniqueId::new().map(|id| id.to_bytes().to_vec());
        let id = id.map_err(|cause| Error::new(cause.kind(), format!("rank 0 failed: {cause}")));
        message = postcard::to_stdvec(&id).unwrap_or_default();
    }
    let (root, mut len) = (world.process_at_rank(0), message.len() as u16);
    root.broadcast_into(&mut len);
    message.resize(len.into(), 0);
    root.broadcast_into(&mut message[..]);

    let unreadable = || error!(Mismatch, "what MPI brought from rank 0 is not a unique id");
    let bytes = postcard::from_bytes::<Result<Vec<u8>>>(&message).map_err(|_| unreadable())??;
    UniqueId::from_bytes(bytes.try_into().map_err(|_| unreadable())?)
}

fn local_rank(world: &impl MpiCommunicator) -> usize {
    world.split_shared(world.rank()).rank() as usize
}
