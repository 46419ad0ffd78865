package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// deviceTimeout bounds the wait for a loop device that is being attached or detached.
const deviceTimeout = 30 * time.Second

// deviceHint is an extended attribute of an image, with the number of the last loop device that had it.
const deviceHint = "trusted.cordon.loop"

// Available returns an error that wraps [ErrUnsupported] if loop devices are unavailable.
func Available() error {
	control, err := openControl()
	if err != nil {
		return err
	}
	return control.Close()
}

func openControl() (*os.File, error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENXIO) {
		err = fmt.Errorf("%w: there are no loop devices (%w)", ErrUnsupported, err)
	}
	return control, err
}

// device opens the image's loop device, and attaches one if there is none. The device stays
// attached while it is open.
//
// Mounts through two devices would destroy the filesystem. So a device is given
// a descriptor that is locked, and the kernel holds that lock for exactly as long
// as the device has the image, whatever becomes of this process.
func (i *Image) device() (*os.File, error) {
	file, err := i.reopen()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for deadline := time.Now().Add(deviceTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return attach(file)
		} else if !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, os.NewSyscallError("flock", err)
		}
		if device, err := findDevice(file); device != nil || err != nil {
			return device, err
		}
	}
	return nil, fmt.Errorf("%s is locked, and no loop device that can be opened has it", i.file.Name())
}

// attach attaches file to a free loop device, which detaches itself at its last close.
func attach(file *os.File) (*os.File, error) {
	control, err := openControl()
	if err != nil {
		return nil, err
	}
	defer control.Close()
	config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: ext4.BlockSize} //nolint:gosec // It is a descriptor.
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR
	// Direct I/O keeps the host from caching each page a second time. The driver's own check
	// believes an overlay, which offers it even if the filesystem beneath does not.
	if direct, err := os.OpenFile(fdPath(file), os.O_RDONLY|unix.O_DIRECT, 0); err == nil {
		_ = direct.Close()
		config.Info.Flags |= unix.LO_FLAGS_DIRECT_IO
	}
	for deadline := time.Now().Add(deviceTimeout); ; {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, os.NewSyscallError("get a loop device", err)
		}
		device, err := openDevice(fmt.Sprint("loop", number), os.O_RDWR)
		if err == nil {
			if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
				_ = unix.Fsetxattr(int(file.Fd()), deviceHint, []byte(strconv.Itoa(number)), 0) // Without it, the search is slower.
				return device, nil
			}
			_ = device.Close()
		}
		// Somebody else may have taken it first.
		if taken := errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO); !taken || time.Now().After(deadline) {
			return nil, fmt.Errorf("set up loop device %d: %w", number, err)
		}
	}
}

// findDevice returns the loop device that has file, or nil.
func findDevice(file *os.File) (*os.File, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, err
	}
	try := func(name string) *os.File {
		device, err := openDevice(name, os.O_RDONLY)
		if err != nil {
			return nil
		}
		if info, err := unix.IoctlLoopGetStatus64(int(device.Fd())); err == nil && info.Device == stat.Dev && info.Inode == stat.Ino {
			return device
		}
		_ = device.Close()
		return nil
	}
	var hint [16]byte
	if n, err := unix.Fgetxattr(int(file.Fd()), deviceHint, hint[:]); err == nil {
		if device := try("loop" + string(hint[:n])); device != nil {
			return device, nil
		}
	}
	inUse, _ := filepath.Glob("/sys/block/loop*/loop") // fails only for a bad pattern
	for _, path := range inUse {
		if device := try(filepath.Base(filepath.Dir(path))); device != nil {
			return device, nil
		}
	}
	return nil, nil
}

// openDevice opens a device in /dev. A privileged container's /dev is a copy that lacks newer
// devices, so openDevice also looks in a devtmpfs of its own. The container's device rules apply
// there too.
func openDevice(name string, flags int) (*os.File, error) {
	device, err := os.OpenFile("/dev/"+name, flags, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return device, err
	}
	mount, err := mounts.New("devtmpfs", 0)
	if err != nil {
		return nil, err
	}
	defer mount.Close()
	return os.OpenFile(fdPath(mount)+"/"+name, flags, 0)
}
