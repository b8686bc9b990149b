"""Runs the threads of a translated kernel one at a time, and performs their collective operations.

Blocks, warps and lanes go in shuffled order, and a warp runs as far ahead as its barriers let it.
Every access is checked for bounds and alignment. One to shared memory is also checked for a race,
and for reading what nothing has written. Fragments are laid out as the PTX ISA describes them.
"""

# Only NumPy's global generator can be seeded inside compiled code.
# ruff: noqa: NPY002

import math

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

# A thread's first registers. It leaves operands in the mailbox, and finds results there.
RESUME, THREAD, BLOCK_X, BLOCK_Y, GRID_X, GRID_Y, MAILBOX = range(7)
COLUMNS = MAILBOX + 130  # of a wgmma
RESERVED = COLUMNS + 1

# Why a thread has stopped. After the reasons before EXIT, it resumes without waiting for others.
COPY, COMMIT, WAIT, PROXY_FENCE, EXIT, BARRIER, WARP_BARRIER, SHUFFLE, BUTTERFLY, BALLOT = range(10)
READ_FRAGMENT, MULTIPLY_16, MULTIPLY_8, GROUP_MULTIPLY, GROUP_COMMIT, GROUP_WAIT = range(10, 16)

GLOBAL_READ, GLOBAL_WRITE, SHARED_READ, SHARED_WRITE, SHARED_ATOMIC = range(5)

FAULTS = (
    None,
    "access outside every array that the kernel was given",
    "access outside shared memory",
    "misaligned access",
    "race in shared memory",
    "read of shared memory that holds no value",
    "threads diverge at a barrier or a warp operation",
    "wgmma reads shared memory with no proxy fence after the copies to it",
)
_OUTSIDE_ARRAYS, _OUTSIDE_SHARED, _MISALIGNED, _RACE, _UNDEFINED, _DIVERGENT, _UNFENCED = range(
    1, 8
)

# The words of the state that a launch shares with `locate`.
FAULT, _WHO, _EPOCH, _WARP_EPOCH, _SHARED, _SHARED_BYTES, _SHADOW, _LAST, ARRAYS = range(9)
_SINK, _SUM_BITS, _PRODUCTS, _DIRTY, EXTENTS, STATE_WORDS = 10, 12, 13, 14, 16, 256
_SEVERAL_LANES, _SEVERAL_WARPS = 1 << 12, 1 << 13
_BY_ATOMICS = 1 << 14
_MAX_COPIES = 256
_MAX_PRODUCTS = 32  # of a warp, under way at once
_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)


@intrinsic
def _words_at(_, address):
    def generate(context, builder, signature, args):
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def _resume(_, step, registers, parameters, state):
    def generate(context, builder, signature, args):
        word = ir.IntType(64)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * 3).as_pointer())
        return builder.call(function, args[1:])

    return types.int64(*[types.int64] * 4), generate


@njit(inline="always")
def _is_unordered(state, stamp):
    """Whether no barrier lies between this thread and another's access, which left `stamp`."""
    who = stamp & 0xFFFF
    if stamp >> 40 != state[_EPOCH] or who == state[_WHO]:
        return False
    same_warp = (who & ~_SEVERAL_LANES) >> 5 == state[_WHO] >> 5
    return not same_warp or stamp >> 16 & 0xFFFFFF == state[_WARP_EPOCH]


@njit(inline="always")
def _watch(state, address, size, access):
    """The shadow has two stamps for each 4 bytes: of the last write, and of the reads since."""
    shadow, who = _words_at(state[_SHADOW]), state[_WHO]
    now, writes = state[_EPOCH] << 40 | state[_WARP_EPOCH] << 16, access != SHARED_READ
    for word in range(address >> 2, (address + size + 3) >> 2):
        written, read = shadow[2 * word], shadow[2 * word + 1]
        commutes = access == SHARED_ATOMIC and written & _BY_ATOMICS != 0
        if (_is_unordered(state, written) and not commutes) or (
            writes and _is_unordered(state, read)
        ):
            state[FAULT] = state[FAULT] or _RACE
        elif access == SHARED_WRITE:
            shadow[2 * word], shadow[2 * word + 1] = now | who, 0
        elif written == 0:
            state[FAULT] = state[FAULT] or _UNDEFINED
        elif writes:
            shadow[2 * word], shadow[2 * word + 1] = now | _BY_ATOMICS, 0
        elif not _is_unordered(state, read):
            shadow[2 * word + 1] = now | who
        elif (read & 0xFFFF & ~_SEVERAL_LANES) >> 5 == who >> 5:
            shadow[2 * word + 1] = now | who | _SEVERAL_LANES
        else:
            shadow[2 * word + 1] = now | _SEVERAL_WARPS


@njit(cache=True, _nrt=False)
def _locate(state_address, access, address, size):
    state, fault = _words_at(state_address), 0
    if address & (size - 1):
        fault = _MISALIGNED
    elif access >= SHARED_READ:
        if 0 <= address <= state[_SHARED_BYTES] - size:
            _watch(state, address, size, access)
            return state[_SHARED] + address
        fault = _OUTSIDE_SHARED
    else:
        at = state[_LAST]
        for _ in range(state[ARRAYS]):
            if state[EXTENTS + at] <= address <= state[EXTENTS + at + 1] - size:
                state[_LAST] = at
                return address
            at = 0 if at + 2 == 2 * state[ARRAYS] else at + 2
        fault = _OUTSIDE_ARRAYS
    state[FAULT] = state[FAULT] or fault
    return state_address + 8 * _SINK


@cfunc("int64(int64, int64, int64, int64)", cache=True)
def locate(state_address, access, address, size):
    """The host address for an access. A bad one sets the fault and goes to a harmless place."""
    return _locate(state_address, access, address, size)


@njit(cache=True)
def _serve(state, reason, box, copies, counts):
    """Copies land as late as they may. `counts` holds those pending, the groups so far, and
    whether any has landed since the last proxy fence.
    """
    shadow = _words_at(state[_SHADOW])
    if reason == COPY:
        _locate(state.ctypes.data, SHARED_WRITE, box[0], 16)
        source = _locate(state.ctypes.data, GLOBAL_READ, box[1], 16)
        if not state[FAULT]:
            for word in range(4):
                shadow[2 * (box[0] // 4 + word)] = 0
            copies[counts[0], 0], copies[counts[0], 1] = box[0], source
            copies[counts[0], 2] = counts[1]
            counts[0] += 1
    elif reason == COMMIT:
        counts[1] += 1
    elif reason == PROXY_FENCE:
        counts[2] = 0
    else:
        kept = 0
        for i in range(counts[0]):
            if copies[i, 2] < counts[1] - box[0]:
                target = _words_at(_locate(state.ctypes.data, SHARED_WRITE, copies[i, 0], 16))
                target[0], target[1] = _words_at(copies[i, 1])[0], _words_at(copies[i, 1])[1]
                counts[2] = 1
            else:
                for field in range(3):
                    copies[kept, field] = copies[i, field]
                kept += 1
        counts[0] = kept


@njit(inline="always")
def _accumulated(word, a, row, b, column, bits):
    """Four products at a time are aligned with the sum to the largest exponent, and cut to so many
    `bits`. With 24 that is the coarsest that tensor cores are known to be.
    """
    total = np.float64(np.uint32(word).view(np.float32))
    for first in range(0, a.shape[1], 4):
        largest = abs(total)
        for j in range(first, first + 4):
            largest = max(largest, abs(a[row, j] * b[column, j]))
        if largest > 0:
            exponent = np.float64(largest).view(np.int64) & (0x7FF << 52)
            unit = np.int64(exponent - ((bits - 1) << 52)).view(np.float64)
            per_unit = 1 / unit
            units = math.trunc(total * per_unit)
            for j in range(first, first + 4):
                units += math.trunc(a[row, j] * b[column, j] * per_unit)
            total = np.int64(np.float64(units * unit).view(np.int64) >> 29 << 29).view(np.float64)
    return np.float32(total).view(np.uint32)


@njit(cache=True)
def _add_products(boxes, sums_at, a, b, bits):
    """The sums are fragments of 16 rows by 8 columns. They end up first in the boxes."""
    for lane in range(32):
        for i in range(len(b) // 2):
            row, column = (lane >> 2) + 4 * (i & 2), 8 * (i >> 2) + (lane & 3) * 2 + (i & 1)
            boxes[lane, i] = _accumulated(boxes[lane, sums_at + i], a, row, b, column, bits)


@njit(cache=True)
def _described(state, descriptor, first, count, decoded):
    """16 columns of some vectors of the swizzled, K-major matrix that a wgmma descriptor names."""
    start, stride = (descriptor & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
    vector_bytes, values = 256 >> (descriptor >> 62 & 3), np.empty((count, 16))
    for vector in range(first, first + count):
        for chunk in range(2):
            at = start + (vector >> 3) * stride + (vector & 7) * vector_bytes + 16 * chunk
            at ^= at >> 3 & (vector_bytes - 16)
            words = _words_at(_locate(state.ctypes.data, SHARED_READ, at, 16))
            for e in range(8):
                code = words[e >> 2] >> 16 * (e & 3) & 0xFFFF
                values[vector - first, 8 * chunk + e] = decoded[code]
    return values


@njit(cache=True)
def _multiply_in_warpgroup(state, reason, boxes, warp, decoded, products):
    """One warp's part of wgmma. It reads shared memory as it starts, and again as it is awaited.

    `products` has a row for each under way: two descriptors, the columns, and its age in commits.
    """
    state[_WHO] = 32 * warp
    if reason == GROUP_MULTIPLY:
        if state[_DIRTY]:
            state[FAULT] = _UNFENCED
        own = products[np.argmin(products[:, 2])]
        own[0], own[1], own[2], own[3] = boxes[0, 0], boxes[0, 1], boxes[0, COLUMNS - MAILBOX], 0
        a = _described(state, own[0], 16 * (warp & 3), 16, decoded)
        state[_PRODUCTS] += 16 * 16 * own[2]
        _add_products(boxes, 2, a, _described(state, own[1], 0, own[2], decoded), state[_SUM_BITS])
    elif reason == GROUP_COMMIT:
        products[:, 3] += 1
    else:
        for own in products:
            if own[2] and own[3] > boxes[0, 0]:
                _described(state, own[0], 16 * (warp & 3), 16, decoded)
                _described(state, own[1], 0, own[2], decoded)
                own[2] = 0


@njit(cache=True)
def _multiply(boxes, depth, decoded, bits):
    """mma.m16n8k8 or k16."""
    a, b, words = np.empty((16, depth)), np.empty((8, depth)), depth // 8
    for lane in range(32):
        group, pair = lane >> 2, (lane & 3) * 2
        for word in range(words):
            for e in range(2):
                column = 8 * word + pair + e
                a[group, column] = decoded[boxes[lane, 2 * word] >> 16 * e & 0xFFFF]
                a[group + 8, column] = decoded[boxes[lane, 2 * word + 1] >> 16 * e & 0xFFFF]
                b[group, column] = decoded[boxes[lane, 2 * words + word] >> 16 * e & 0xFFFF]
    _add_products(boxes, 3 * words, a, b, bits)


@njit(cache=True)
def _cooperate(state, reason, boxes, first_thread, decoded, spare):
    if reason in (SHUFFLE, BUTTERFLY):
        for lane in range(32):
            spare[lane] = boxes[(boxes[lane, 1] ^ (lane if reason == BUTTERFLY else 0)) & 31, 0]
        for lane in range(32):
            boxes[lane, 0] = spare[lane]
    elif reason == BALLOT:
        votes = 0
        for lane in range(32):
            votes |= (boxes[lane, 0] & 1) << lane
        boxes[:, 0] = votes
    elif reason == READ_FRAGMENT:
        for lane in range(32):
            state[_WHO] = first_thread + lane
            spare[lane] = _locate(state.ctypes.data, SHARED_READ, boxes[lane, 0], 16)
        for lane in range(32):
            for block in range(4):
                both = _words_at(spare[8 * block + (lane >> 2)])[lane >> 1 & 1]
                boxes[lane, block] = both >> 32 * (lane & 1) & 0xFFFFFFFF
    elif reason != WARP_BARRIER:
        depth = 16 if reason == MULTIPLY_16 else 8
        state[_PRODUCTS] += 16 * 8 * depth
        _multiply(boxes, depth, decoded, state[_SUM_BITS])


@njit(cache=True)
def _run_warp(step, parameters, state, registers, warp, copies, counts, decoded, spare, products):
    """Run a warp to its next block barrier or its end. Returns which of the two."""
    lanes = registers[32 * warp : 32 * warp + 32]
    state[_WARP_EPOCH] = 0
    while True:
        first_reason, order = -1, np.random.randint(1024)
        for turn in range(32):
            lane = (turn * (order >> 5 | 1) + order) & 31
            thread = state[_WHO] = 32 * warp + lane
            own = lanes.ctypes.data + lane * lanes.strides[0]
            while True:
                reason = _resume(step, own, parameters.ctypes.data, state.ctypes.data)
                if reason >= EXIT or state[FAULT]:
                    break
                _serve(state, reason, lanes[lane, MAILBOX:], copies[thread], counts[thread])
            if turn == 0:
                first_reason = reason
            elif not state[FAULT] and lanes[lane, RESUME] != lanes[order & 31, RESUME]:
                state[FAULT] = _DIVERGENT
            if state[FAULT]:
                return EXIT
        if first_reason <= BARRIER:
            return first_reason
        state[_WARP_EPOCH] += first_reason == WARP_BARRIER
        boxes = lanes[:, MAILBOX:RESERVED]
        if first_reason >= GROUP_MULTIPLY:
            _multiply_in_warpgroup(state, first_reason, boxes, warp, decoded, products[warp])
        else:
            _cooperate(state, first_reason, boxes, 32 * warp, decoded, spare)


@njit(cache=True)
def _run_grid(step, parameters, state, registers, grid, shared_bytes, seed, decoded):
    np.random.seed(seed)
    threads, spare = len(registers), np.empty(32, np.int64)
    memory, shadow = np.empty(shared_bytes + 16, np.uint8), np.empty(shared_bytes // 2, np.int64)
    state[_SHARED], state[_SHARED_BYTES] = memory.ctypes.data, shared_bytes
    state[_SHADOW] = shadow.ctypes.data
    copies = np.empty((threads, _MAX_COPIES, 3), np.int64)
    counts, warps = np.empty((threads, 3), np.int64), np.arange(threads // 32)
    products = np.empty((threads // 32, _MAX_PRODUCTS, 4), np.int64)
    for block in np.random.permutation(grid[0] * grid[1]):
        shadow[:], counts[:], products[:], state[_EPOCH] = 0, 0, 0, 0
        for thread in range(threads):
            own = registers[thread]
            own[RESUME], own[THREAD], own[GRID_X], own[GRID_Y] = 0, thread, grid[0], grid[1]
            own[BLOCK_Y], own[BLOCK_X] = divmod(block, grid[0])
        reason = BARRIER
        while reason == BARRIER:
            state[_EPOCH] += 1
            state[_DIRTY] = counts[:, 2].max()
            np.random.shuffle(warps)
            for warp in warps:
                reason = _run_warp(
                    step,
                    parameters,
                    state,
                    registers,
                    warp,
                    copies,
                    counts,
                    decoded,
                    spare,
                    products,
                )
                if (
                    not state[FAULT]
                    and registers[32 * warp, RESUME] != registers[32 * warps[0], RESUME]
                ):
                    state[FAULT] = _DIVERGENT
                if state[FAULT]:
                    return memory, shadow
    return memory, shadow  # alive until here


def run_grid(step, parameters, extents, registers, grid, shared_bytes, seed, sum_bits):
    """Returns the first fault or None, and how many products the tensor cores made.

    `extents` are the start and the end of each array.
    """
    state = np.zeros(STATE_WORDS, np.int64)
    state[ARRAYS], state[EXTENTS : EXTENTS + len(extents)] = len(extents) // 2, extents
    state[_SUM_BITS] = sum_bits
    _run_grid(step, parameters, state, registers, grid, shared_bytes, seed, _FLOAT16_VALUES)
    return FAULTS[state[FAULT]], int(state[_PRODUCTS])
