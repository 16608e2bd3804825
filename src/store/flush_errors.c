#include "store/flush_errors.h"

static void note(struct setbacks *setbacks, int error, bool owed)
{
    setbacks->count++;
    setbacks->last_error = error;
    if (owed)
        setbacks->owed_error = error;
}

void setbacks_note_disconnection(struct setbacks *setbacks, int error)
{
    note(setbacks, error, true);
}

void setbacks_stamp(struct setbacks *setbacks, struct store_io *io)
{
    io->setback_count = setbacks->count;
    io->owed_error = 0;
    if (io->op != STORE_FLUSH)
        return;
    io->owed_error = setbacks->owed_error;
    setbacks->owed_error = 0;
    setbacks->changed = false;
}

void setbacks_complete(struct setbacks *setbacks, struct store_io *io, int error)
{
    bool touched = io->setback_count != setbacks->count;
    if (io->op == STORE_FLUSH && error) {
        note(setbacks, error, setbacks->changed);
    } else if (io->op == STORE_FLUSH) {
        error = touched ? setbacks->last_error : io->owed_error;
    } else if (store_op_changes(io->op) && !error) {
        setbacks->changed = true;
        if (touched)
            setbacks->owed_error = setbacks->last_error;
    }
    io->error = error;
    io->done(io);
}
