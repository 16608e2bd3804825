# Bash completion for weir(1). It reads commands and options from --help, so they are those of the installed version.
# shellcheck shell=bash

# Offers each line of standard input that starts as the word being typed. Unlike compgen -W, it expands nothing.
_weir_offer() {
    local line
    while IFS= read -r line; do
        [[ $line == "$cur"* ]] && COMPREPLY+=("$line")
    done
    return 0
}

# _weir_value OPTION VALUE-NAME
_weir_value() {
    local choices=()
    case $1 in
    --durability) choices=(safe through deferred) ;;
    --format)
        choices=(table json)
        [[ ${words[1]} != status ]] || choices+=(prometheus)
        ;;
    --compress) choices=(lz4 zstd off) ;;
    --fs) choices=(ext4 xfs) ;;
    --pageout) choices=(s3-fifo one-pass second-lap) ;;
    --sector-size) choices=(512 1K 2K 4K) ;;
    --via) choices=(auto ublk fuse kernel) ;;
    esac
    case $2 in
    DIR) _filedir -d ;;
    FILE | PATH | STORE) _filedir ;;
    USER*) _usergroup -u ;;
    *) ((${#choices[@]} == 0)) || _weir_offer < <(printf '%s\n' "${choices[@]}") ;;
    esac
}

# _weir_count_operands HELP: prints how many words before the cursor are neither options nor their values.
_weir_count_operands() {
    local count=0 index
    for ((index = 2; index < cword; index++)); do
        if [[ ${words[index]} != -* ]]; then
            ((count++))
        elif [[ ${words[index]} == -o || $1 =~ $'\n  '"${words[index]} "[A-Z] ]]; then
            ((index++))
        fi
    done
    echo "$count"
}

_weir() {
    # shellcheck disable=SC2034 # _init_completion sets them all
    local cur prev words cword split
    _init_completion -s || return
    local weir=${1/#\~/$HOME}

    if ((cword == 1)) || [[ ${words[1]} == help ]]; then
        _weir_offer < <("$weir" --help 2>/dev/null | sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p')
        [[ $cur != -* ]] || _weir_offer <<<$'--help\n--version'
        return
    fi

    local help
    help=$("$weir" "${words[1]}" --help 2>/dev/null) || return 0
    local usage=${help#*Usage: }
    usage=${usage%%$'\n'*}
    local operands
    operands=$(_weir_count_operands "$help")
    if [[ $prev == --* && $help =~ $'\n  '"$prev "([A-Z]+) ]]; then
        _weir_value "$prev" "${BASH_REMATCH[1]}"
    elif [[ $cur == -* ]]; then
        _weir_offer < <(sed -n 's/^  \(--[a-z-]*\).*/\1/p' <<<"$help")
    elif [[ $usage =~ (NAME|SOURCE)\ \[?(FILE|DIR|SNAPSHOT) ]] && ((operands == 1)); then
        [[ ${BASH_REMATCH[2]} == SNAPSHOT ]] || _weir_value "" "${BASH_REMATCH[2]}"
    elif [[ $usage == *STORE* ]] || ((operands == 0)); then
        # Beside names, paths are offered only once one has been begun.
        if [[ $usage == *STORE* || ($usage =~ DIR|FILE|TARGET && $cur == [./~]*) ]]; then
            _filedir
        fi
        if [[ $usage =~ NAME|SOURCE|TARGET ]]; then
            _weir_offer < <("$weir" list 2>/dev/null | sed '1d; s/ .*//')
        fi
    fi
} && complete -F _weir weir
