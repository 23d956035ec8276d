# The steps of ci/gpu.sh, and their report. It sets `report`, `part`, `machine` and `slowness`.

due=0
failures=0
results=""
: >"$report.log"
: >"$SCRATCH/details"

# Whether the process has ended by that second of the script.
ends_by() {
  while kill -0 "$1" 2>/dev/null; do
    ((SECONDS < $2)) || return 1
    sleep 0.2
  done
}

# run_until SECOND COMMAND...: fails with 124 if it has to stop the command. On SIGINT pytest and
# Python say how far they came. SIGABRT is for a process that waits where it sees no interrupt, or
# that missed it: Python does not wake for one that comes just before it goes to sleep.
run_until() {
  local end=$1 job
  set -m # gives the job a process group, in which SIGINT is not ignored
  ("${@:2}") </dev/null &
  job=$!
  set +m
  if ends_by "$job" $((end - 6)); then
    wait "$job"
    return
  fi
  kill -INT -- "-$job"
  ends_by "-$job" $((end - 2)) || kill -ABRT -- "-$job"
  ends_by "-$job" "$end" || kill -KILL -- "-$job"
  wait "$job"
  return 124
}

# step SECONDS TITLE COMMAND...: a step may also use the seconds that those before it have left. The
# report is complete after each one, whatever happens later.
step() {
  local title=$2 start=$SECONDS result=passed log=$SCRATCH/log
  due=$((due + $1 * slowness))
  run_until "$due" "${@:3}" >"$log" 2>&1
  case $? in
    0) ;;
    124) result="FAILED: its time ran out" ;;
    *) result=FAILED ;;
  esac
  [ "$result" = passed ] || failures=$((failures + 1))
  echo "$title: $result"
  results+="| $title | $result | $((SECONDS - start)) |"$'\n'
  printf '\n== %s\n' "$title" | cat - "$log" >>"$report.log"
  printf '\n## %s\n\n```\n%s\n```\n' "$title" "$(excerpt "$log")" >>"$SCRATCH/details"
  printf '# ci/gpu.sh %s, on %s\n\n| Step | Result | Seconds |\n|---|---|--:|\n%s' \
    "$part" "$machine" "$results" | cat - "$SCRATCH/details" >"$report.md"
  [ "$result" = passed ]
}

# The first failures are likeliest to be the cause, and the summary comes last.
excerpt() {
  if (($(wc -l <"$1") <= 400)); then
    cat "$1"
  else
    head -n 300 "$1" && echo "[$part.log has the rest]" && tail -n 100 "$1"
  fi
}

conclude() {
  echo "$failures steps failed; see $report.md"
  ((failures == 0))
}
