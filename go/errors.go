package cgpin

// Kind is the stable part of an [Error]. Test for one with [errors.Is].
// Its value is the name that JSON output and Varlink use.
type Kind string

const (
	ErrInvalidInput     Kind = "InvalidInput"     // The request or a file is wrong in itself.
	ErrNotFound         Kind = "NotFound"         // There is no such workload, member or cgroup.
	ErrConflict         Kind = "Conflict"         // The name or cgroup belongs to another workload.
	ErrStale            Kind = "Stale"            // The id is that of an earlier grant or binding.
	ErrBusy             Kind = "Busy"             // Tasks or memory are still in use.
	ErrDeferred         Kind = "Deferred"         // Refused until something is released.
	ErrInfeasible       Kind = "Infeasible"       // Refused for good on this machine.
	ErrPermissionDenied Kind = "PermissionDenied" // The caller lacks a right or a privilege.
	ErrUnsupported      Kind = "Unsupported"      // The kernel, the mode or the daemon lacks a feature.
	ErrLimitExceeded    Kind = "LimitExceeded"    // The request is over a size limit.
	ErrKernel           Kind = "Kernel"           // A system call failed, or a write did not hold.
	ErrState            Kind = "State"            // The state file cannot be used or written.
	ErrDaemonRunning    Kind = "DaemonRunning"    // A daemon owns the state, so it cannot be embedded.
	ErrUnavailable      Kind = "Unavailable"      // The daemon cannot be reached, or the client is closed.
	ErrTimedOut         Kind = "TimedOut"         // Also matches context.DeadlineExceeded.
	ErrCancelled        Kind = "Cancelled"        // Also matches context.Canceled.
	ErrInternal         Kind = "Internal"         // A bug in cgpin.
)

func (k Kind) Error() string { return "cgpin: " + string(k) }

// Error is the failure of a call.
type Error struct {
	Kind Kind
	// Message names the cause and the remedy. Its wording may change.
	Message string

	cause error
}

func (e *Error) Error() string { return "cgpin: " + e.Message }

// Unwrap gives the kind and, if there is one, the error of the context or the system call behind it.
func (e *Error) Unwrap() []error {
	if e.cause == nil {
		return []error{e.Kind}
	}
	return []error{e.Kind, e.cause}
}

func wrap(kind Kind, action string, cause error) error {
	return &Error{Kind: kind, Message: action + ": " + cause.Error(), cause: cause}
}
