//! The part of libfabric's ABI that we use, under its own names. A test checks it against the headers.
//!
//! Most structures end at the last field that we need: libfabric allocates those, and only ever grows them
//! at the end. Its data calls are inline functions, so we go through the objects' tables as they do.

use std::ffi::{c_char, c_int, c_void};

/// The version of the API whose behaviour we ask for: 1.9.
pub const API_VERSION: u32 = 1 << 16 | 9;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),+ $(,)? })+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64)),+),+];
    };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type),+ })+

        /// Each field's structure, name, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            (stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())
        ),+),+];
    };
}

constants! {
    u64 {
        FI_TAGGED = 1 << 3, FI_RECV = 1 << 10, FI_SEND = 1 << 11,
        FI_LOCAL_COMM = 1 << 51, FI_REMOTE_COMM = 1 << 52,
        FI_CONTEXT = 1 << 59, FI_CONTEXT2 = 1 << 52, FI_RX_CQ_DATA = 1 << 56,
        FI_TRANSMIT_COMPLETE = 1 << 27,
        FI_ADDR_UNSPEC = u64::MAX,
    }
    u32 { FI_SOCKADDR = 1, FI_SOCKADDR_IN = 2, FI_SOCKADDR_IN6 = 3, FI_ADDR_STR = 9 }
    c_int {
        FI_MR_LOCAL = 1 << 2, FI_MR_VIRT_ADDR = 1 << 4, FI_MR_ALLOCATED = 1 << 5,
        FI_MR_PROV_KEY = 1 << 6, FI_MR_ENDPOINT = 1 << 9,
        FI_EP_RDM = 3, FI_THREAD_DOMAIN = 3, FI_PROGRESS_MANUAL = 2, FI_RM_ENABLED = 2,
        FI_CQ_FORMAT_MSG = 2, FI_ENABLE = 6, FI_BUS_PCI = 1, FI_LINK_DOWN = 1,
        FI_ERRNO_OFFSET = 256, FI_EAVAIL = 259,
    }
}

/// A pointer that we neither follow nor call.
type Opaque = *mut c_void;
type Open<A, T> = unsafe extern "C" fn(*mut fid_domain, *mut A, *mut *mut T, Opaque) -> c_int;

structures! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: *mut u8, dest_addr: Opaque, handle: Opaque,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize, size: usize,
    }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize,
    }
    fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize, mem_tag_format: u64,
    }
    fi_domain_attr {
        domain: Opaque, name: *const c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
    }
    fi_fabric_attr { fabric: Opaque, name: *const c_char, prov_name: *const c_char }

    fid_nic { fid: fid, device_attr: Opaque, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr }
    fi_bus_attr { bus_type: c_int, attr: fi_pci_attr }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_link_attr { address: Opaque, mtu: usize, speed: usize, state: c_int }

    fid { fclass: usize, context: Opaque, ops: *mut fi_ops }
    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Opaque) -> c_int,
    }

    fid_fabric { fid: fid, ops: *mut fi_ops_fabric }
    fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Opaque) -> c_int,
    }

    fid_domain { fid: fid, ops: *mut fi_ops_domain, mr: *mut fi_ops_mr }
    fi_ops_domain {
        size: usize,
        av_open: Open<fi_av_attr, fid_av>, cq_open: Open<fi_cq_attr, fid_cq>, endpoint: Open<fi_info, fid_ep>,
    }

    fid_mr { fid: fid, mem_desc: Opaque }
    fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(*mut fid, *mut u8, usize, u64, u64, u64, u64, *mut *mut fid_mr, Opaque) -> c_int,
    }

    fid_av { fid: fid, ops: *mut fi_ops_av }
    fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Opaque, map_addr: Opaque,
        flags: u64,
    }
    fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Opaque) -> c_int,
    }

    fid_cq { fid: fid, ops: *mut fi_ops_cq }
    fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int, wait_cond: c_int,
        wait_set: Opaque,
    }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: Opaque,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    fi_cq_msg_entry { op_context: Opaque, flags: u64, len: usize }
    fi_cq_err_entry {
        op_context: Opaque, flags: u64, len: usize, buf: Opaque, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Opaque, err_data_size: usize,
    }
    fi_context2 { internal: [Opaque; 8] }

    fi_ops_ep { size: usize, cancel: unsafe extern "C" fn(*mut fid, Opaque) -> isize }
    fid_ep { fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, msg: Opaque, rma: Opaque, tagged: *mut fi_ops_tagged }
    fi_ops_cm {
        size: usize,
        setname: Opaque,
        getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
    }
    fi_ops_tagged {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Opaque, u64, u64, u64, Opaque) -> isize,
        recvv: Opaque,
        recvmsg: Opaque,
        send: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Opaque, u64, u64, Opaque) -> isize,
    }
}

/// The functions that the library exports.
pub struct Functions {
    pub getinfo: unsafe extern "C" fn(u32, Opaque, Opaque, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int,
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}
