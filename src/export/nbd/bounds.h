/*
 * What clients may cost. docs/reference/nbd.md repeats these figures.
 *
 * A connection keeps memory for three things: input that it cannot act on yet, pieces of requests that are with the
 * disk, and output that the socket would not take. All of it counts against its export's allowance. Once that is
 * spent, the export's connections turn *lean*: they go on in small steps, each within a floor of its own. So memory is
 * bounded, and yet no connection ever waits for another.
 */
#pragma once

enum {
    NBD_MAX_CONNECTIONS = 512,
    NBD_HANDSHAKE_SECONDS = 10,
    NBD_MAX_OPTION_BYTES = 12 << 10, /* the longest name and the longest query, with room to spare */
    NBD_MAX_PAYLOAD_BYTES = 32 << 20,
    NBD_MAX_COMMANDS = 256, /* unanswered, on one connection */
    NBD_MAX_EXTENTS = 512,  /* in one reply */

    /* Clients that left with requests parked. With this many, an export takes no new ones until its store moves. */
    NBD_MAX_ABANDONED = 128,

    NBD_PAGE_BYTES = 4096, /* pieces end at multiples of this, so that none makes the disk read before it writes */

    /* A step is the most in one receive, piece or send. Longer ones save system calls, but leave the CPU's cache. */
    NBD_STEP_BYTES = 256 << 10,
    NBD_LEAN_STEP_BYTES = 16 << 10,

    NBD_PARKED_BYTES = 4 << 20,     /* one connection's pieces: 2 GB/s from a store that takes 2 ms */
    NBD_ALLOWANCE_BYTES = 16 << 20, /* unless the export sets its own */
    NBD_TURN_BYTES = 1 << 20,       /* sent to one client before the loop's others get a turn */
};
