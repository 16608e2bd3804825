#include "store/flush_errors.h"

static void note(struct flush_errors *flush_errors, int error, bool owed)
{
    flush_errors->count++;
    flush_errors->last_error = error;
    if (owed)
        flush_errors->owed_error = error;
}

void flush_errors_note_disconnection(struct flush_errors *flush_errors, int error)
{
    note(flush_errors, error, true);
}

void flush_errors_stamp(struct flush_errors *flush_errors, struct store_io *io)
{
    io->flush_error_count = flush_errors->count;
    io->owed_error = 0;
    if (io->op != STORE_FLUSH)
        return;
    io->owed_error = flush_errors->owed_error;
    flush_errors->owed_error = 0;
    flush_errors->changed = false;
}

void flush_errors_complete(struct flush_errors *flush_errors, struct store_io *io, int error)
{
    bool touched = io->flush_error_count != flush_errors->count;
    if (io->op == STORE_FLUSH && error) {
        note(flush_errors, error, flush_errors->changed);
    } else if (io->op == STORE_FLUSH) {
        error = touched ? flush_errors->last_error : io->owed_error;
    } else if (store_op_changes(io->op) && !error) {
        flush_errors->changed = true;
        if (touched)
            flush_errors->owed_error = flush_errors->last_error;
    }
    io->error = error;
    io->done(io);
}
