# shellcheck shell=bash
# Completion for ferrulectl, which itself knows its commands, options, disks and methods.
_ferrulectl() {
	# Without -r, read undoes the backslashes of a name that is partly typed.
	local current words=("${COMP_WORDS[@]:1:COMP_CWORD-1}") choice
	# shellcheck disable=SC2162
	read current <<<"$2"
	COMPREPLY=()
	while IFS= read -r choice; do
		COMPREPLY+=("$(printf %q "$choice")")
	done < <("$1" --complete "${words[@]}" "$current" 2>/dev/null)
}
complete -o default -F _ferrulectl ferrulectl
